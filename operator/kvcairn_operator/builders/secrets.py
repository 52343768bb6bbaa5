"""The Secrets of nodes and of engines. All that is generated follows from what the nodes' Secret holds."""

import base64
import hmac
import json
import secrets
from collections.abc import Collection
from datetime import datetime, timedelta

from kvcairn._sizes import LEAST_TIER_BYTES, parse_size
from kvcairn_operator import certificates
from kvcairn_operator.builders.cache import Blocked, Cache, Tenant
from kvcairn_operator.certificates import Files
from kvcairn_operator.models import Object
from kvcairn_operator.names import DEFAULT_TENANT

# Redis reads its certificate only at start, and a restart empties it.
_REDIS_LIFETIME = timedelta(days=3650)


def files_of(secret: Object | None) -> Files:
    data = (secret or {}).get("data", {})
    return {name: base64.b64decode(value).decode(errors="replace") for name, value in data.items()}


def encoded(files: Files) -> dict[str, str]:
    return {name: base64.b64encode(text.encode()).decode() for name, text in files.items()}


def _under(prefix: str, files: Files) -> Files:
    return {name.removeprefix(prefix): text for name, text in files.items() if name.startswith(prefix)}


def _derived(files: Files, purpose: str) -> str:
    return hmac.new(files["seed"].encode(), purpose.encode(), "sha256").hexdigest()[:48]


def _credential(files: Files, tenant: Tenant) -> str:
    return _derived(files, f"tenant {tenant.name} {tenant.uid}{tenant.credential_revision}")


def _owners(cache: Cache, old: Files, purged: Collection[str]) -> dict[str, str]:
    """For each name, the uid of the CacheTenant whose data is under it, or "" until that is purged."""
    declared = {tenant.name: tenant.uid for tenant in cache.declared_tenants if tenant.name != DEFAULT_TENANT}
    before: dict[str, str] = json.loads(old.get("tenants.json", "{}"))
    gone = [name for name, uid in before.items() if declared.get(name) != uid and (uid or name not in purged)]
    # A name may have data from a tenant of which this Secret never knew, in Redis or on a retained volume.
    unknown = declared.keys() - before.keys()
    gone += [tenant.name for tenant in cache.declared_tenants if tenant.is_new and tenant.name in unknown]
    return declared | dict.fromkeys(gone, "")


def leaving(files: Files) -> list[str]:
    """Names whose data is to be purged. No new tenant of that name is let in until it is."""
    return [name for name, uid in json.loads(files["tenants.json"]).items() if not uid]


def _roster(cache: Cache, files: Files, nodes: int) -> str:
    lines = ["[admin]", f'credentials = ["{files["admin"]}"]']
    barred = leaving(files)
    for tenant in (tenant for tenant in cache.tenants if tenant.name not in barred):
        lines += [f"[tenants.{tenant.name}]", f'credentials = ["{_credential(files, tenant)}"]']
        if tenant.quota:
            lines.append(f"quota = {max(LEAST_TIER_BYTES, parse_size(tenant.quota) // max(1, nodes))}")
    return "\n".join([*lines, ""])


def _tls(cache: Cache, old: Files, given: Files | None, now: datetime) -> Files:
    """ca.crt is what engines trust, and is empty without TLS."""
    tls = cache.spec.tls
    if not tls.secret_name:
        # Issued even while TLS is off: a pod of the old template may still restart.
        own = certificates.renewed(_under("own.", old), cache.key.host, now)
        served = {"tls.crt": own["tls.crt"], "tls.key": own["tls.key"], "ca.crt": own["ca.crt"]}
        return {f"own.{name}": text for name, text in own.items()} | served
    if flaw := "it does not exist" if given is None else certificates.flaw(given, cache.key.host, now):
        raise Blocked("BadTlsSecret", f"the Secret {tls.secret_name} cannot be used: {flaw}")
    assert given
    return {name: given[name] for name in ("tls.crt", "tls.key", "ca.crt")}


def _redis(cache: Cache, old: Files, given: Files | None, now: datetime) -> Files:
    tier = cache.spec.tiers.redis
    if not tier:
        # Kept for the pods that have yet to be replaced.
        return {name: text for name, text in old.items() if name.startswith("redis.")}
    if tier.secret_name:
        if not (given and given.get("url")):
            lack = "does not exist" if given is None else "has no url"
            raise Blocked("BadRedisSecret", f"the Secret {tier.secret_name} {lack}")
        given = given | {"url": given["url"].strip()}  # One made from a file ends in a line break.
        return {f"redis.{name}": given[name] for name in ("url", "password", "ca.crt") if given.get(name)}
    own, host = _under("redis.", old), cache.key.redis.host
    if certificates.flaw(own, host, now):
        own = certificates.issue(host, now, _REDIS_LIFETIME) | {"password": secrets.token_hex(24)}
    return {f"redis.{name}": text for name, text in (own | {"url": f"rediss://{host}:6379"}).items()}


def node_files(
    cache: Cache,
    old: Files,
    given_tls: Files | None,
    given_redis: Files | None,
    nodes: int,
    now: datetime,
    purged: Collection[str] = (),
) -> Files:
    """What the nodes' Secret is to hold, given what it holds."""
    files = {"seed": old.get("seed") or secrets.token_hex(32)}
    files["admin"] = _derived(files, "admin")
    files["tenants.json"] = json.dumps(_owners(cache, old, purged), sort_keys=True)
    files["tenants.toml"] = _roster(cache, files, nodes)
    files |= _tls(cache, old, given_tls, now) | _redis(cache, old, given_redis, now)
    files["trusted.crt"] = f"{files['ca.crt']}\n{files.get('redis.ca.crt', '')}"
    return files | ({} if cache.spec.tls.enabled else {"ca.crt": ""})


def nodes_secret(cache: Cache, files: Files) -> Object:
    return cache.child("Secret", cache.key.nodes_secret, "node", data=encoded(files))


def connection_secrets(cache: Cache, files: Files) -> list[Object]:
    key = cache.key
    return [
        cache.child(
            "Secret",
            key.connection_secret(namespace, tenant.name),
            "connection",
            namespace,
            data=encoded(
                {"address": key.address, "credential": _credential(files, tenant), "ca.crt": files["ca.crt"]}
            ),
        )
        for tenant in cache.tenants
        for namespace in dict.fromkeys([key.namespace, *tenant.namespaces])
    ]

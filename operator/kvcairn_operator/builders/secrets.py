"""The Secrets of nodes and of engines. All that is generated follows from what the nodes' Secret holds."""

import base64
import contextlib
import hashlib
import hmac
import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import msgspec

from kvcairn.protocol.admin_messages import NodeState
from kvcairn.util.sizes import parse_duration, parse_size
from kvcairn_operator.builders import certificates, overlap
from kvcairn_operator.builders.cache import Blocked, DesiredCache, Tenant
from kvcairn_operator.builders.certificates import Files
from kvcairn_operator.builders.overlap import Credentials
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import DEFAULT_TENANT

# Redis reads its certificate only at start, and a restart empties it.
_REDIS_LIFETIME = timedelta(days=3650)
S3_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
_CREDENTIAL = re.compile(r"[!-~]{16,256}")


def files_of(secret: Object | None) -> Files:
    data = (secret or {}).get("data", {})
    return {name: base64.b64decode(value).decode(errors="replace") for name, value in data.items()}


def encoded(files: Files) -> dict[str, str]:
    return {name: base64.b64encode(text.encode()).decode() for name, text in files.items()}


def _under(prefix: str, files: Files) -> Files:
    return {name.removeprefix(prefix): text for name, text in files.items() if name.startswith(prefix)}


def _derived(files: Files, purpose: str) -> str:
    return hmac.new(files["seed"].encode(), purpose.encode(), "sha256").hexdigest()[:48]


def credentials_in(files: Files) -> dict[str, Credentials]:
    return msgspec.json.decode(files.get("credentials.json", "{}"), type=dict[str, Credentials])


def tenants_digest(files: Files) -> str:
    return hashlib.sha256(files.get("tenants.toml", "").encode()).hexdigest()


def leaving(files: Files) -> list[str]:
    """Names whose data is to be purged. No new tenant of that name is let in until it is."""
    return [name for name, uid in json.loads(files["tenants.json"]).items() if not uid]


def has_one_tenant(files: Files) -> bool:
    """Whether no other tenant is declared, and none has left whose data is yet to be purged."""
    return not json.loads(files["tenants.json"])


@dataclass
class NodeFiles:
    """What the nodes' Secret is to hold, given what it holds.

    A Secret of the user's that cannot be used leaves its part as it was, and holds up no other.
    """

    cache: DesiredCache
    old: Files
    now: datetime
    given: Mapping[str, Files] = field(default_factory=dict)  # Those of the user's that exist, by name.
    states: Sequence[NodeState] = ()
    purged: Collection[str] = ()

    def __post_init__(self) -> None:
        self.blocked: Blocked | None = None
        self.bad_credentials: dict[str, str] = {}  # Why, by tenant.
        self._overlap = timedelta(seconds=self.cache.spec.overlap_seconds)
        self.files = files = {"seed": self.old.get("seed") or secrets.token_hex(32)}
        files |= {purpose: _derived(files, purpose) for purpose in ("admin", "viewer")}
        files["tenants.json"] = json.dumps(self._owners(), sort_keys=True)
        files["credentials.json"] = msgspec.json.encode(self._credentials()).decode()
        files["tenants.toml"] = self._tenant_table()
        files |= self._tls() | self._redis() | self._s3()
        files["trusted.crt"] = f"{overlap.trusted(files)}\n{files.get('redis.ca.crt', '')}"

    def _owners(self) -> dict[str, str]:
        """For each name, the uid of the CacheTenant whose data is under it, or "" until that is purged."""
        tenants = [tenant for tenant in self.cache.named_tenants.values() if tenant.name != DEFAULT_TENANT]
        declared = {tenant.name: tenant.uid for tenant in tenants}
        before: dict[str, str] = json.loads(self.old.get("tenants.json", "{}"))
        gone = [
            name
            for name, uid in before.items()
            if declared.get(name) != uid and (uid or name not in self.purged)
        ]
        # A name may have data from a tenant that this Secret never knew, in Redis or on a retained volume.
        gone += [tenant.name for tenant in tenants if tenant.is_new and tenant.name not in before]
        return declared | dict.fromkeys(gone, "")

    def _credentials(self) -> dict[str, Credentials]:
        tenants, before = self.cache.tenants, dict[str, Credentials]()
        with contextlib.suppress(msgspec.DecodeError):
            before = credentials_in(self.old)
        found = {t.name: before[t.name] for t in tenants if t.name in before and before[t.name].uid == t.uid}
        nodes_know = all(state.tenants_digest == tenants_digest(self.old) for state in self.states)
        for tenant in tenants:
            secret, revision = tenant.credential_secret, tenant.credential_revision
            source, own = f"secret {secret}" if secret else f"revision {revision}", found.get(tenant.name)
            if not own:
                wanted = _derived(self.files, f"tenant {tenant.name} {tenant.uid}{revision}")
            elif own.source == source or secret:
                wanted = own.next[0] if own.next else own.given
            else:  # Never an earlier one, which may have leaked.
                wanted = secrets.token_hex(24)
            wanted = (secret and self._given_credential(tenant, found)) or wanted
            own = own or Credentials(tenant.uid, source, wanted)
            found[tenant.name] = own.towards(source, wanted, nodes_know, self.now, self._overlap)
        return {tenant.name: found[tenant.name] for tenant in tenants}

    def _given_credential(self, tenant: Tenant, found: dict[str, Credentials]) -> str:
        given = self.given.get(tenant.credential_secret)
        credential = (given or {}).get("credential", "").removeprefix("\ufeff").strip()
        taken = {each for name, own in found.items() if name != tenant.name for each in own.accepted}
        if given is None:
            flaw = "does not exist"
        elif not credential:
            flaw = "has no key `credential`"
        elif not _CREDENTIAL.fullmatch(credential):
            flaw = "must hold 16 to 256 ASCII characters with no space"
        elif credential in taken | {self.files["admin"], self.files["viewer"]}:
            flaw = "holds a credential that is another's"
        else:
            return credential
        self.bad_credentials[tenant.name] = f"the Secret {tenant.credential_secret} {flaw}"
        return ""

    def _tenant_table(self) -> str:
        lines = ["[admin]", f'credentials = ["{self.files["admin"]}"]']
        barred, credentials = leaving(self.files), credentials_in(self.files)
        for tenant in (tenant for tenant in self.cache.tenants if tenant.name not in barred):
            lines += [
                f"[tenants.{tenant.name}]",
                f"credentials = {json.dumps(credentials[tenant.name].accepted)}",
            ]
            if tenant.quota:
                lines.append(f"quota = {parse_size(tenant.quota)}")
            if times := list(filter(None, (tenant.retention, self.cache.spec.retention))):
                lines.append(f'retention = "{min(times, key=parse_duration)}"')
        return "\n".join([*lines, ""])

    def _tls(self) -> Files:
        tls, host, old = self.cache.spec.tls, self.cache.key.host, self.old
        own: Files = {}
        if not tls.secret_name:
            wanted = own = certificates.renewed(_under("own.", old), host, self.now)
        else:
            wanted = self.given.get(tls.secret_name, {})
            is_there = tls.secret_name in self.given
            if flaw := certificates.flaw(wanted, host, self.now) if is_there else "it does not exist":
                self.blocked = Blocked("BadTlsSecret", f"the Secret {tls.secret_name} cannot be used: {flaw}")
                if "tls.crt" not in old:
                    raise self.blocked
                own = _under("own.", old)
                wanted = old | {"ca.crt": overlap.trusted(old) or old["ca.crt"] or own["ca.crt"]}
        files = overlap.served(wanted, old, host, self.now, self._overlap)
        allow_plain = not any(state.tls for state in self.states)
        files |= overlap.switched(files, tls.enabled, old, allow_plain, self.now, self._overlap)
        return files | {f"own.{name}": text for name, text in own.items()}

    def _redis(self) -> Files:
        tier, own, host = self.cache.spec.tiers.redis, _under("redis.", self.old), self.cache.key.redis.host
        if tier and tier.secret_name:
            given = self.given.get(tier.secret_name, {})
            if given.get("url"):
                own = {name: given[name] for name in ("password", "ca.crt") if given.get(name)}
                own["url"] = given["url"].strip()  # One made from a file ends in a line break.
            else:
                lack = "has no url" if tier.secret_name in self.given else "does not exist"
                self.blocked = Blocked("BadRedisSecret", f"the Secret {tier.secret_name} {lack}")
        elif tier:
            if certificates.flaw(own, host, self.now):
                own = certificates.issue(host, self.now, _REDIS_LIFETIME) | {
                    "password": secrets.token_hex(24)
                }
            own["url"] = f"rediss://{host}:6379"
        # With no tier, they are kept for the pods that have yet to be replaced.
        return {f"redis.{name}": text for name, text in own.items()}

    def _s3(self) -> Files:
        tier, own = self.cache.spec.tiers.s3, _under("s3.", self.old)
        if tier and tier.secret_name:
            given = self.given.get(tier.secret_name, {})
            if lacking := [name for name in S3_KEYS if not given.get(name, "").strip()]:
                lack = f"has no {lacking[0]}" if tier.secret_name in self.given else "does not exist"
                self.blocked = Blocked("BadS3Secret", f"the Secret {tier.secret_name} {lack}")
            else:
                own = {name: given[name].strip() for name in (*S3_KEYS, "ca.crt") if given.get(name)}
        return {f"s3.{name}": text for name, text in own.items()}


def nodes_secret(cache: DesiredCache, files: Files) -> Object:
    return cache.child("Secret", cache.key.nodes_secret, "node", data=encoded(files))


def _connection(cache: DesiredCache, files: Files, credential: str) -> dict[str, str]:
    return encoded({"address": cache.key.address, "credential": credential, "ca.crt": files["ca.crt"]})


def viewer_secret(cache: DesiredCache, files: Files) -> Object:
    data = _connection(cache, files, files["viewer"])
    return cache.child("Secret", cache.key.viewer_secret, "viewer", data=data)


def connection_secrets(cache: DesiredCache, files: Files) -> list[Object]:
    key, credentials = cache.key, credentials_in(files)
    return [
        cache.child(
            "Secret",
            key.connection_secret(namespace, tenant.name),
            "connection",
            namespace,
            data=_connection(cache, files, credentials[tenant.name].given),
        )
        for tenant in cache.tenants
        for namespace in dict.fromkeys([key.namespace, *tenant.namespaces])
    ]

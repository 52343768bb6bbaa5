"""Who a credential belongs to. The file is read again whenever it changes."""

import hashlib
import hmac
import re
import secrets
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from kvcairn.model import hashing
from kvcairn.util.files import Reloading, read_secret
from kvcairn.util.sizes import parse_duration, parse_size
from kvcairn_node.config import StartError

DEFAULT_TENANT = "default"
# A proof lets whoever sees it guess the credential offline.
LEAST_CREDENTIAL_CHARS = 16
MAX_TENANTS, MAX_CREDENTIALS = 1024, 4096
_STRING_OR_COMMENT = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|#.*""")


class Identity(NamedTuple):
    """Whose a credential is."""

    tenant: str
    is_admin: bool


ADMIN = Identity(DEFAULT_TENANT, True)
VIEWER = Identity("(viewer)", False)


class _AdminSection(msgspec.Struct, forbid_unknown_fields=True):
    """The `[admin]` section of the tenants file."""

    credentials: list[str] = []


class _TenantSection(_AdminSection):
    """A `[tenants.NAME]` section."""

    quota: str | int | None = None
    retention: str | int | None = None


class _TenantsFile(msgspec.Struct, forbid_unknown_fields=True):
    """The tenants file as it is written."""

    admin: _AdminSection = msgspec.field(default_factory=_AdminSection)
    tenants: dict[str, _TenantSection] = {}


class TenantTable(NamedTuple):
    """The tenants file, checked and indexed."""

    identities: dict[str, Identity]  # By credential.
    quotas: dict[str, int]
    names: list[str]
    fingerprints: dict[str, tuple[int, ...]]  # Of each tenant's credentials.
    by_fingerprint: dict[int, list[str]]
    retention: dict[str, float]
    digest: str


def read_tenants(path: Path) -> TenantTable:
    try:
        text = path.read_text("utf-8-sig")
        file = msgspec.convert(tomllib.loads(text), _TenantsFile)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text") from error
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
    identities: dict[str, Identity] = {}
    holders = [("admin", ADMIN, file.admin)]
    holders += [(f"tenant {name}", Identity(name, False), each) for name, each in file.tenants.items()]
    for name, identity, holder in holders:
        if not re.fullmatch(r"[\w.-]{1,63}", identity.tenant, re.ASCII):
            raise ValueError(
                f"{identity.tenant!r} is no tenant's name: use up to 63 letters, digits, '.', '_' and '-'"
            )
        for credential in map(str.strip, holder.credentials):
            if len(credential) < LEAST_CREDENTIAL_CHARS:
                raise ValueError(
                    f"a credential of {name} is shorter than {LEAST_CREDENTIAL_CHARS} characters"
                )
            if identities.setdefault(credential, identity) != identity:
                raise ValueError(f"a credential of {name} is also another's")
    if not identities:
        raise ValueError("it has no credentials")
    if len(file.tenants) > MAX_TENANTS or len(identities) > MAX_CREDENTIALS:
        raise ValueError(f"it is past the limit of {MAX_TENANTS} tenants or {MAX_CREDENTIALS} credentials")
    quotas, retention = {}, {}
    for name, tenant in file.tenants.items():
        try:
            if tenant.quota is not None:
                quotas[name] = parse_size(str(tenant.quota))
        except ValueError as error:
            raise ValueError(f"the quota of tenant {name}: {error}") from error
        try:
            if tenant.retention is not None:
                retention[name] = parse_retention(str(tenant.retention))
        except ValueError as error:
            raise ValueError(f"the retention of tenant {name}: {error}") from error
    fingerprints = {
        name: tuple(hashing.fingerprint(each.strip()) for each in tenant.credentials)
        for name, tenant in file.tenants.items()
    }
    by_fingerprint: dict[int, list[str]] = {}
    for credential in identities:
        by_fingerprint.setdefault(hashing.fingerprint(credential), []).append(credential)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return TenantTable(
        identities, quotas, list(file.tenants), fingerprints, by_fingerprint, retention, digest
    )


def parse_retention(text: str) -> float:
    if not text.strip()[-1:].isalpha():  # Meant as days and taken as seconds, it would empty the cache.
        raise ValueError(f"{text!r} has no unit: write as in 30m, 12h or 7d")
    return parse_duration(text, least=1)


def _read_viewer(path: Path) -> str:
    if len(credential := read_secret(path)) < LEAST_CREDENTIAL_CHARS:
        raise ValueError(f"the credential is shorter than {LEAST_CREDENTIAL_CHARS} characters")
    return credential


def _without_the_revoked(table: TenantTable, path: Path) -> TenantTable:
    """The table without the credentials that a broken file no longer lists.

    A file with a mistake grants nothing new, but what it no longer lists is withdrawn all the same.
    """
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return table
    listed = {(double or single).strip() for double, single in _STRING_OR_COMMENT.findall(text)}
    return table._replace(identities={c: who for c, who in table.identities.items() if c in listed})


class Tenants:
    """The node's tenants and credentials.

    Without a file, everyone is the default tenant and an administrator.
    """

    def __init__(self, path: Path | None, only_one: bool, viewer_file: Path | None = None) -> None:
        self.own_credential = secrets.token_hex(16)  # With which the node calls itself.
        self.before_use: Callable[[TenantTable], None] = lambda _: None  # Of a file that has changed.
        self._path, self._only_one, self._viewer_file = path, only_one, viewer_file
        self._sole: list[str] | None = None
        self._file: Reloading[TenantTable] | None = None
        self._viewer: Reloading[str] | None = None

    def read(self) -> Self:
        """Read the files for the first time. Raises StartError."""
        path, viewer = self._path, self._viewer_file
        try:
            self._file = Reloading(lambda: self._load(path), path).read() if path else None
        except ValueError as error:
            raise StartError(f"--tenants {path}: {error}") from error
        try:
            self._viewer = Reloading(lambda: _read_viewer(viewer), viewer).read() if viewer else None
        except ValueError as error:
            raise StartError(f"--viewer-credential-file: {error}") from error
        return self

    def _load(self, path: Path) -> TenantTable:
        try:
            table = read_tenants(path)
            self._sole = table.names if self._sole is None else self._sole
            if self._only_one and (len(table.names) > 1 or table.names != self._sole):
                raise ValueError(
                    "with --shared-memory or --nixl a node has one tenant, who can read all its memory"
                )
        except ValueError:
            if self._file:
                self._file.value = _without_the_revoked(self._file.value, path)
            raise
        self.before_use(table)
        return table

    @property
    def required(self) -> bool:
        return self._file is not None

    @property
    def current(self) -> TenantTable:
        return self._file.value if self._file else TenantTable({}, {}, [DEFAULT_TENANT], {}, {}, {}, "")

    @property
    def error(self) -> str:
        return self._file.error if self._file else ""

    def refresh(self) -> bool:
        if self._viewer:
            self._viewer.refresh()
        return bool(self._file and self._file.refresh())

    def identity(self, credential: str) -> Identity | None:
        if not self.required or hmac.compare_digest(credential.encode(), self.own_credential.encode()):
            return ADMIN
        if self._viewer and hmac.compare_digest(credential.encode(), self._viewer.value.encode()):
            return VIEWER
        return self.current.identities.get(credential)

    def proven(self, nonce: bytes, mac: bytes, fingerprint: int) -> str | None:
        """The credential that gives this proof."""
        credentials = [self.own_credential, *self.current.by_fingerprint.get(fingerprint, ())]
        credentials += [self._viewer.value] if self._viewer else []
        return next((c for c in credentials if hmac.compare_digest(hashing.proof(c, nonce), mac)), None)

    def admin_credential(self) -> str:
        """The credential with which it calls its peers: the first administrator's."""
        return next((credential for credential, who in self.current.identities.items() if who.is_admin), "")

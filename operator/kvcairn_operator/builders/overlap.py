"""Changing a credential or TLS with no moment in which an engine is refused.

Nodes learn the new before engines do, and take the old for `overlapSeconds` more. How far a change has come
is kept in the nodes' Secret.
"""

from datetime import datetime, timedelta

import msgspec

from kvcairn_operator.builders import certificates
from kvcairn_operator.builders.certificates import Files

# A node that has not taken up its Secret by then must not keep an old credential valid.
NODES_TIME = timedelta(minutes=2)
ALLOW_PLAIN = "allow-plain"
_ALWAYS, _AUTHORITIES, _SINCE = "always", "authorities.crt", "new-authority-since"


class Credentials(msgspec.Struct, frozen=True, omit_defaults=True):
    """One tenant's credentials during a rotation."""

    uid: str
    source: str  # The Secret or the revision that the latest is for.
    given: str  # To its engines.
    next: tuple[str, datetime] | None = None  # With when the nodes were given it.
    former: tuple[tuple[str, datetime], ...] = ()  # Each with when it was replaced.

    @property
    def accepted(self) -> list[str]:
        return [self.given, *(credential for credential, _ in filter(None, (self.next, *self.former)))]

    def towards(
        self, source: str, wanted: str, nodes_know: bool, now: datetime, overlap: timedelta
    ) -> "Credentials":
        given, former, coming = self.given, self.former, None
        if wanted != given:
            coming = self.next if self.next and self.next[0] == wanted else (wanted, now)
            if coming is self.next and (nodes_know or now >= coming[1] + NODES_TIME):
                given, former, coming = wanted, (*former, (given, now)), None
        former = tuple((old, since) for old, since in former if old != wanted and now < since + overlap)
        return Credentials(self.uid, source, given, coming, former)


def served(wanted: Files, old: Files, host: str, now: datetime, overlap: timedelta) -> Files:
    """The certificate files that nodes serve now.

    A certificate from a new authority is served once engines trust that, and then they forget the old.
    """
    before = old.get(_AUTHORITIES) or old.get("ca.crt", "")
    at_once = {"tls.crt": wanted["tls.crt"], "tls.key": wanted["tls.key"], _AUTHORITIES: wanted["ca.crt"]}
    if certificates.flaw(old | {"ca.crt": before}, host, now):
        return at_once
    news = certificates.added(before, wanted["ca.crt"])
    if not (_SINCE in old or (news and wanted["tls.crt"] != old["tls.crt"])):
        return at_once
    since = now if news else datetime.fromisoformat(old[_SINCE])
    if now >= since + 2 * overlap:
        return at_once
    files = old if now < since + overlap else wanted
    both = {_AUTHORITIES: f"{before.rstrip()}\n{news}", _SINCE: since.isoformat()}
    return {name: files[name] for name in ("tls.crt", "tls.key")} | both


def switched(
    files: Files, enabled: bool, old: Files, nodes_allow_plain: bool, now: datetime, overlap: timedelta
) -> Files:
    """The files for the next step of turning TLS on or off.

    ca.crt is what engines trust, and is empty for no TLS. Nodes always have a certificate.
    """
    if not enabled:
        keeps_tls = old.get("ca.crt") and not (nodes_allow_plain and ALLOW_PLAIN in old)
        return {ALLOW_PLAIN: _ALWAYS, "ca.crt": files[_AUTHORITIES] if keeps_tls else ""}
    since = old.get(ALLOW_PLAIN, _ALWAYS if old.get("ca.crt") == "" else "")
    since = now.isoformat() if since == _ALWAYS else since
    is_overlapping = since and now < datetime.fromisoformat(since) + overlap
    return {"ca.crt": files[_AUTHORITIES]} | ({ALLOW_PLAIN: since} if is_overlapping else {})


def trusted(files: Files) -> str:
    return files.get(_AUTHORITIES, "")


def under_way(files: Files, credentials: dict[str, Credentials]) -> str:
    """What is changing, if anything."""
    changes = [f"the credential of {name}" for name, own in credentials.items() if len(own.accepted) > 1]
    changes += ["the authority for TLS"] if _SINCE in files else []
    changes += ["whether TLS is on"] if ALLOW_PLAIN in files and files["ca.crt"] else []
    return ", ".join(changes)

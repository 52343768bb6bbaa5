"""At every step of a change, nodes take what engines have now and what they had a step before."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from kvcairn_node.server.tenants import read_tenants
from kvcairn_operator.builders import certificates, secrets
from kvcairn_operator.builders.cache import Tenant
from tests.operator.conftest import NOW, cache_with

HOST = "demo.team.svc"
OWN = Tenant("search", "uid-2", None, [], credential_secret="own")


def passes(cache, files, given=None, nodes_follow=True, minutes=12):
    """The nodes' Secret after each, a minute apart."""
    made = [files]
    for minute in range(minutes):
        known = made[-1 if nodes_follow else 0]
        state = SimpleNamespace(tenants_digest=secrets.tenants_digest(known), tls="allow-plain" not in known)
        made.append(
            secrets.NodeFiles(cache, made[-1], NOW + timedelta(minutes=minute), given or {}, [state]).files
        )
    return made


def start(cache, given=None):
    return secrets.NodeFiles(cache, {}, NOW, given or {}).files


def lets_in(nodes, engines, tmp_path):
    (tmp_path / "tenants").write_text(nodes["tenants.toml"])
    known = read_tenants(tmp_path / "tenants").identities
    if not all(own.given in known for own in secrets.credentials_in(engines).values()):
        return False
    if not engines["ca.crt"]:
        return "allow-plain" in nodes
    issuers = {authority.subject for authority in certificates._read(engines["ca.crt"])}
    return certificates._read(nodes["tls.crt"])[0].issuer in issuers


CHANGES = {
    "TLS on": ({"tls": {"enabled": False}}, {}),
    "TLS off": ({}, {"tls": {"enabled": False}}),
    "to a given certificate": ({}, {"tls": {"secretName": "tls"}}),
    "from a given certificate": ({"tls": {"secretName": "tls"}}, {}),
    "from a given certificate to none": ({"tls": {"secretName": "tls"}}, {"tls": {"enabled": False}}),
    "a new revision": ({}, {"tenants": [Tenant("default", "", None, [], "2")]}),
    "to a given credential": ({"tenants": [Tenant("search", "uid-2", None, [])]}, {"tenants": [OWN]}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_engine_is_refused_on_the_way_and_the_old_ends(change, tmp_path):
    given = {"tls": certificates.issue(HOST, NOW), "own": {"credential": '\ufeffa-"given"-credential\\\r\n'}}
    before, after = (cache_with(**fields) for fields in CHANGES[change])
    made = passes(after, start(before, given), given)
    for step in range(1, len(made)):
        # An engine may be some minutes behind, and a node a moment.
        assert all(lets_in(made[step], engines, tmp_path) for engines in made[max(0, step - 4) : step + 1])
        assert lets_in(made[step - 1], made[step], tmp_path)
    assert made[-1] == made[-2] and lets_in(made[-1], made[0], tmp_path) == (change == "TLS off")
    assert bool(made[-1]["ca.crt"]) == after.spec.tls.enabled


def test_a_credential_that_was_replaced_never_returns():
    leaked = start(cache_with())
    rotated = passes(cache_with([Tenant("default", "", None, [], "2")]), leaked)[-1]
    reverted = passes(cache_with(), rotated, minutes=20)[-1]
    accepted = [secrets.credentials_in(files)["default"].accepted for files in (leaked, rotated, reverted)]
    assert len({credential for (credential,) in accepted}) == 3


def test_a_node_that_does_not_follow_holds_a_new_credential_up_for_two_minutes():
    cache = cache_with([Tenant("default", "", None, [], "2")])
    made = passes(cache, start(cache_with()), nodes_follow=False, minutes=3)
    given = [secrets.credentials_in(files)["default"].given for files in made]
    assert given[0] == given[2] != given[3]


@pytest.mark.parametrize(
    ("given", "flaw"),
    [
        (None, "does not exist"),
        ({"password": "x" * 20}, "no key"),
        ({"credential": "short"}, "16 to 256"),
        ({"credential": "sixteen letters and a space"}, "no space"),
        ("default", "another's"),
    ],
)
def test_a_bad_credential_is_named_and_the_last_good_one_stays(given, flaw):
    cache = cache_with([OWN])
    old = start(cache, {"own": {"credential": "the-last-good-credential"}})
    given = {"credential": secrets.credentials_in(old)[given].given} if given == "default" else given
    made = secrets.NodeFiles(cache, old, NOW, {"own": given} if given else {})
    assert flaw in made.bad_credentials["search"] and made.files == old

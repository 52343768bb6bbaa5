from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from kvcairn_operator.builders.certificates import flaw, issue, renewed
from tests.operator.conftest import NOW

HOST = "demo.team.svc"


def verify(served, trusted, now):
    authorities = Store(x509.load_pem_x509_certificates(trusted["ca.crt"].encode()))
    verifier = PolicyBuilder().store(authorities).time(now).build_server_verifier(x509.DNSName(HOST))
    verifier.verify(x509.load_pem_x509_certificate(served["tls.crt"].encode()), [])


def test_over_three_years_a_client_or_a_node_may_always_be_hours_behind():
    files = first = renewed({}, HOST, NOW)
    served = set()
    for now in (NOW + timedelta(hours=12 * step) for step in range(2 * 3 * 365)):
        old, files = files, renewed(files, HOST, now)
        verify(files, old, now)
        verify(old, files, now)
        assert files["ca.crt"].count("BEGIN") <= 2
        served.add(files["tls.crt"])
    assert len(served) == 5
    with pytest.raises(VerificationError):
        verify(files, first, now)


@pytest.mark.parametrize("damage", [{}, {"tls.key": "rubbish"}, {"ca.crt": ""}])
def test_what_has_expired_or_is_damaged_is_issued_anew(damage):
    now = NOW if damage else NOW + timedelta(days=400)
    files = renewed(issue(HOST, NOW) | damage, HOST, now)
    verify(files, files, now)
    assert renewed(files, HOST, now) == files


def test_a_given_certificate_is_refused_with_its_flaw():
    good = issue(HOST, NOW)
    assert flaw(good, HOST, NOW) == flaw(issue("*.team.svc", NOW), HOST, NOW) == ""
    assert "no ca.crt" in flaw(good | {"ca.crt": ""}, HOST, NOW)
    assert "PEM" in flaw(good | {"tls.crt": "x"}, HOST, NOW)
    assert "key is not" in flaw(good | {"tls.key": issue(HOST, NOW)["tls.key"]}, HOST, NOW)
    assert "not for other.team.svc" in flaw(good, "other.team.svc", NOW)
    assert "expired" in flaw(good, HOST, NOW + timedelta(days=366))

"""Certificates that renew themselves without a moment in which a client would refuse them.

Each has an authority of its own, whose key is thrown away once it has signed. A renewal adds the next
authority to those that clients trust, and serves the next certificate only a day later.
"""

from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=365)
RENEW_BEFORE = timedelta(days=120)
NOTICE = timedelta(days=1)
_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM

Files = dict[str, str]


def issue(host: str, now: datetime, lifetime: timedelta = LIFETIME) -> Files:
    signer, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()

    def named(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])

    def signed(subject: str, holder: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> str:
        builder = x509.CertificateBuilder(
            named(f"kvcairn CA {serial:x}"),
            named(subject),
            holder.public_key(),
            x509.random_serial_number(),
            now - _CLOCK_SKEW,
            now + lifetime,
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(holder.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM).decode()

    only_signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    unencrypted = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return {
        "ca.crt": signed(
            f"kvcairn CA {serial:x}", signer, x509.BasicConstraints(True, 0), only_signs_certificates
        ),
        "tls.crt": signed(
            "kvcairn",
            key,
            x509.BasicConstraints(False, None),
            x509.SubjectAlternativeName([x509.DNSName(host)]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        ),
        "tls.key": unencrypted.decode(),
    }


def _read(pem: str) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates(pem.encode())


def added(before: str, after: str) -> str:
    """The certificates that are only in the second."""
    return "".join(each.public_bytes(_PEM).decode() for each in _read(after) if each not in _read(before))


def flaw(files: Files, host: str, now: datetime, prefix: str = "tls") -> str:
    """Why these cannot serve `host`, if they cannot."""
    if missing := [name for name in (f"{prefix}.crt", f"{prefix}.key", "ca.crt") if not files.get(name)]:
        return f"it has no {' and no '.join(missing)}"
    try:
        _read(files["ca.crt"])
        certificate = _read(files[f"{prefix}.crt"])[0]
        key = serialization.load_pem_private_key(files[f"{prefix}.key"].encode(), None)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, TypeError):
        return "its certificates and key must be in PEM, and the key unencrypted"
    except x509.ExtensionNotFound:
        names = x509.SubjectAlternativeName([])
    if key.public_key() != certificate.public_key():
        return "its key is not the certificate's"
    if not {host, f"*.{host.partition('.')[2]}"} & set(names.get_values_for_type(x509.DNSName)):
        return f"its certificate is not for {host}"
    return "its certificate has expired" if certificate.not_valid_after_utc <= now else ""


def renewed(old: Files, host: str, now: datetime) -> Files:
    """The certificate files as they should be now, mostly the same as `old`.

    They are tls.crt, tls.key and ca.crt, and during a renewal next.crt and next.key.
    """
    files = {name: old.get(name, "") for name in ("tls.crt", "tls.key", "ca.crt")}
    broken = flaw(old, host, now)
    if not flaw(old, host, now, "next"):
        announced = _read(old["next.crt"])[0].not_valid_before_utc + _CLOCK_SKEW
        prefix = "tls" if broken or now >= announced + NOTICE else "next"
        files |= {f"{prefix}.crt": old["next.crt"], f"{prefix}.key": old["next.key"]}
    elif broken:
        return issue(host, now)
    elif now >= _read(files["tls.crt"])[0].not_valid_after_utc - RENEW_BEFORE:
        new = issue(host, now)
        files |= {
            "next.crt": new["tls.crt"],
            "next.key": new["tls.key"],
            "ca.crt": old["ca.crt"] + new["ca.crt"],
        }
    current = [authority for authority in _read(files["ca.crt"]) if authority.not_valid_after_utc > now]
    return files | {"ca.crt": "".join(authority.public_bytes(_PEM).decode() for authority in current)}

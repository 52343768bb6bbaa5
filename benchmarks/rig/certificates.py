"""TLS for nodes on loopback. The tests use this too."""

import datetime
import ipaddress
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.rig import NotInstalled


def issue(folder: Path, hosts: Sequence[str] = (), days: float = 5) -> Path:
    """A new authority, and its certificate for loopback and these host names."""
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ModuleNotFoundError as error:
        raise NotInstalled("certificates need the package cryptography") from error

    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now = datetime.datetime.now(datetime.UTC)

    def certificate(name: str, own_key: Any, *extensions: x509.ExtensionType) -> bytes:
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN={text}") for text in (name, "ca"))
        builder = x509.CertificateBuilder(
            issuer,
            subject,
            own_key.public_key(),
            x509.random_serial_number(),
            now - datetime.timedelta(1),
            now + datetime.timedelta(days),
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(own_key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    folder.mkdir(exist_ok=True)
    signing = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    names = x509.SubjectAlternativeName(
        [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), *map(x509.DNSName, hosts)]
    )
    (folder / "ca.pem").write_bytes(certificate("ca", ca_key, x509.BasicConstraints(True, 0), signing))
    (folder / "cert.pem").write_bytes(certificate("node", key, names))
    (folder / "key.pem").write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )
    return folder


def flags(folder: Path) -> tuple[object, ...]:
    return (
        "--tls-cert",
        folder / "cert.pem",
        "--tls-key",
        folder / "key.pem",
        "--ca-file",
        folder / "ca.pem",
    )

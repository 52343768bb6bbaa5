"""Nodes for the scenarios: plain, or as most clusters run them, with TLS and credentials."""

import contextlib
import secrets
import tempfile
from pathlib import Path

from benchmarks.rig import certificates
from kvcairn_cli.bench.cache import BenchTarget
from kvcairn_cli.bench.nodes import new_model
from kvcairn_cli.common.processes import start_node


def plain(stack: contextlib.ExitStack, host_bytes: int) -> BenchTarget:
    return BenchTarget(stack.enter_context(start_node("--host-memory", host_bytes)).address, new_model())


def secured(stack: contextlib.ExitStack, host_bytes: int) -> tuple[BenchTarget, BenchTarget, Path]:
    """As a tenant reaches it, as an administrator does, and the folder of its certificate."""
    folder = certificates.issue(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    tenants, sections = folder / "tenants.toml", ""
    for name, section in (("tenant", "tenants.bench"), ("admin", "admin")):
        (folder / name).write_text(credential := secrets.token_hex(24))
        sections += f'[{section}]\ncredentials = ["{credential}"]\n'
    tenants.write_text(sections)
    flags = ("--host-memory", host_bytes, "--tenants", tenants, *certificates.flags(folder))
    address, model = stack.enter_context(start_node(*flags)).address, new_model()
    tenant, admin = (
        BenchTarget(address, model, {"credential_file": folder / name, "ca_file": folder / "ca.pem"})
        for name in ("tenant", "admin")
    )
    return tenant, admin, folder

"""The manual says what the commands take and print."""

import re
from pathlib import Path

import pytest
import typer.main

from kvcairn_cli import kubectl, main
from tests.support import HYBRID, Run, metric, wait_for
from tests.support.clusters import cli

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/reference/configuration.md").read_text()
COMMANDS = typer.main.get_command(main.make_app()).commands


def flags_of(command):
    return {f for p in command.params for f in (*p.opts, *p.secondary_opts) if f.startswith("--")}


def flags_under(heading):
    section = re.search(rf"(?ms)^## {heading}$(.*?)(^## |\Z)", REFERENCE)
    return set(re.findall(r"`(--[a-z0-9-]+)", section[1] if section else ""))


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_each_flag_of_a_command_and_no_other(name):
    own, listed = flags_of(COMMANDS[name]), flags_under(f"kvcairn {name}")
    assert own - flags_under("Shared flags") <= listed <= own


def test_the_reference_has_the_programs_own_flags_and_every_variable():
    for app in (main.make_app(), main.make_app(main.ADMIN_COMMANDS, kubectl._flags_for_help)):
        assert flags_of(typer.main.get_command(app)) <= flags_under("Shared flags")
    source = "".join(file.read_text() for file in ROOT.glob("[a-z]*/kvcairn*/**/*.py"))
    variables = set(re.findall(r'KVCAIRN_[A-Z0-9_]+|(?<=environ.get\(")[A-Z_]+(?=")', source))
    assert {"KVCAIRN_CACHE", "POD_NAME"} <= variables
    assert not {name for name in variables if f"`{name}`" not in REFERENCE}


def check_promised_keys(command, printed):
    page = (ROOT / "docs/reference/json.md").read_text()
    rows = re.findall(rf"(?m)^\| `{command}` \|(.*?)\| (.*) \|$", page)
    assert rows
    for path, keys in rows:
        found = printed
        for step in filter(None, path.strip(" `").split(".")):
            found = found[{"*": next(iter(found)), "[]": 0}.get(step, step)]
        assert set(re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", keys))) <= found.keys()


def test_json_has_the_keys_that_are_promised(local_node, connect, tmp_path):
    node, run, trace = local_node(disk=tmp_path / "disk", disk_bytes=8 << 20), Run(40), tmp_path / "trace"
    run.store(cache := connect(node), HYBRID)
    cache.match(HYBRID, run.tokens, request_id="id").close()
    cache.match(HYBRID, [1]).close()
    wait_for(lambda: metric(node, "engines") and metric(node, "misses_total"))
    trace.write_text('{"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [1]}')
    there = "--cache", node.address
    wait_for(lambda: cli("status", *there, "--json")["engines"][0]["spaces"])
    for command, *arguments in [
        ("status", *there),
        ("top", "--interval", 0.1, *there),
        ("doctor", *there),
        ("explain", "id", *there),
        ("explain --misses", *there),
        ("purge --dry-run", "--all", *there),
        ("purge", "--all", *there),
        ("drain", node.address, "--flush"),
        ("replay", trace, "--capacity-tokens", 4096),
        ("bench", "--tokens", 64, "--rounds", 1),
    ]:
        check_promised_keys(command, cli(*command.split(), *arguments, "--json"))

"""Sizes, durations, addresses and flags as people type them."""

from pathlib import Path
from typing import Annotated

import pytest
import typer.main

from kvcairn.util.address import parse_address, parse_addresses
from kvcairn.util.sizes import parse_size
from kvcairn_cli.common.options import Failure, file_option, seconds_option
from kvcairn_cli.main import make_app
from kvcairn_cli.servers.route import _url, _urls
from kvcairn_connectors import plugin

COMMANDS = typer.main.get_command(make_app()).commands


def test_sizes():
    sizes = {"8Gi": 8 << 30, "8GiB": 8 << 30, "8G": 8 * 10**9, " 8 gb": 8 * 10**9, "1.5Gi": 3 << 29}
    sizes |= {"65536": 1 << 16, ".5Gi": 1 << 29, "8\N{NO-BREAK SPACE}GiB\r\n": 8 << 30}
    sizes |= {"1e9": 10**9, "1.5E+9": 15 * 10**8, "10g": 10**10}
    assert {text: parse_size(text) for text in sizes} == sizes
    assert parse_size("0Gi", least=0) == 0


@pytest.mark.parametrize("text", ["0.5", "8", "4096"])
def test_gigabytes_or_a_share_without_a_unit_are_not_taken_for_bytes(text):
    with pytest.raises(ValueError, match=f"add a unit, as in {text}Gi"):
        parse_size(text, least=0)


def given(kind, option, text):
    """What a command gets for a flag."""

    def command(flag: Annotated[kind, option]):
        return flag

    (program := typer.Typer()).command()(command)
    return program([f"--flag={text}"], standalone_mode=False)


def test_durations():
    durations = {"30": 30, ".5": 0.5, "30s": 30, "5m": 300, "500ms": 0.5, "1h30m": 5400, " 1.5 h": 5400}
    assert {text: given(float, seconds_option(""), text) for text in durations} == durations


@pytest.mark.parametrize("text", ["nan", "inf", "-1", "1m30", "1M", "1,5", "1 30", "", "50ms", "2h"])
def test_a_mistake_in_a_duration_is_named(text):
    with pytest.raises(typer.BadParameter, match=r"not a duration|at least 0\.1|at most 3600"):
        given(float, seconds_option("", 0.1, 3600), text)


def read_flags(command, *arguments):
    return COMMANDS[command].make_context(command, list(arguments)).params


@pytest.mark.parametrize(
    "words", ["node --lease-seconds", "node --grace-seconds", "top --interval", "record file --seconds"]
)
def test_every_duration_flag_takes_units_and_has_an_end(words):
    *_, flag = words = words.split()
    for text, seconds in {"7": 7, "30s": 30, "5m": 300, "500ms": 0.5}.items():
        assert read_flags(*words, text)[flag[2:].replace("-", "_")] == seconds
    for text in ("inf", "nan", "999999999999d"):
        with pytest.raises(typer.BadParameter, match=r"not a duration|at most"):
            read_flags(*words, text)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("purge --tenant a --tenant b", "--tenant is given 2 times, and takes one value"),
        ("purge --model=a --model b", "--model is given 2 times"),
        ("purge --origin a --tenant a --origin b", "--origin is given 2 times"),
        ("status --cache a --cache b", "--cache .* with commas"),
        ("serve model --cache a --cache b", "--cache .* with commas"),
        ("node --peers a --peers b", "--peers .* with commas"),
        ("drain a --to b --to c", "--to .* with commas"),
    ],
)
def test_a_repeated_flag_is_refused_where_a_value_would_be_dropped(words, cause):
    with pytest.raises(Failure, match=cause):
        read_flags(*words.split())


def test_a_server_s_setting_a_switch_and_a_flag_of_many_values_may_be_repeated():
    assert read_flags("node", "--host-memory=1Gi", "--host-memory=2Gi")["host_memory"] == "2Gi"
    assert read_flags("status", "--json", "--json")["as_json"]
    assert list(read_flags("demo", "--model=a", "--model=b")["model"]) == ["a", "b"]


def test_a_home_folder_is_expanded_and_a_url_is_not_taken_for_a_path():
    assert given(Path, file_option(""), "~/kv") == Path.home() / "kv"
    for text, cause in {"file:///kv": "without file://", "/a,/b": "one path", "": "empty"}.items():
        with pytest.raises(typer.BadParameter, match=cause):
            given(Path, file_option(""), text)


@pytest.mark.parametrize("parse", [parse_address, parse_addresses, _urls])
@pytest.mark.parametrize("scheme", ["redis://", "http://", ""])
def test_a_password_in_an_address_is_refused_unseen(parse, scheme):
    with pytest.raises(ValueError, match="no user or password") as refusal:
        parse(f"{scheme}me:secret,secret@a:1")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "model", "--ca-file", "ca.crt"], "give its --cache too"),
        (["route", "http://127.0.0.1:1/v1,http://127.0.0.1:1/v1/chat/completions"], "given twice"),
        (["drain", "127.0.0.1:1", "--flush", "--cancel"], "takes no --flush or --to"),
        (["drain", "127.0.0.1:1", "--to", "127.0.0.1:2", "--cancel"], "takes no --flush or --to"),
        (["route", "http://127.0.0.1:1/?key=1"], "not an engine's URL"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(arguments, cause, monkeypatch):
    monkeypatch.delenv("KVCAIRN_CACHE", raising=False)
    with pytest.raises(Failure, match=cause):
        make_app()(arguments, standalone_mode=False)


@pytest.mark.parametrize(
    ("value", "is_on", "warns"),
    [(on, True, False) for on in ("1", "True", "yes", " ON ")]
    + [(off, False, False) for off in ("", "0", "false", "No", "off")]
    + [("enabled", False, True)],
)
def test_the_vllm_switch_takes_the_usual_words_and_warns_of_others(value, is_on, warns, monkeypatch, caplog):
    monkeypatch.setenv("KVCAIRN_VLLM", value)
    assert (plugin._is_on(), "KVCAIRN_VLLM" in caplog.text) == (is_on, warns)


def test_a_revision_is_not_ignored_for_a_folder(tmp_path):
    from kvcairn_engine.errors import ModelError
    from kvcairn_engine.model.model import Model

    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ModelError, match="--revision is for a model on the hub"):
        Model.load(str(tmp_path), "v2")


def test_addresses():
    addresses = {" a.b:1 ": "a.b:1", "demo": "demo:7480", "::1": "[::1]:7480", "[::1]:2": "[::1]:2"}
    addresses |= {"[::1]": "[::1]:7480", "tcp://a : 1": "a:1", " HTTP://[::1]:2/ ": "[::1]:2"}
    assert {text: str(parse_address(text)) for text in addresses} == addresses
    urls = {" a ": "http://a:8000", "::1": "http://[::1]:8000", "a:1/v1": "http://a:1"}
    urls |= {"https://a/llm/v1/ ": "https://a/llm", "http://[::1]:2": "http://[::1]:2"}
    assert {text: _url(text) for text in urls} == urls


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("https://a:1", "without https://"),
        ("::1:7480", r"needs brackets, as in \[::1\]:7480"),
        ("7480", "no IP address"),
        ("127.0.0.1.7480", "no IP address"),
        ("a:70000", "ports end at 65535"),
        ("::1:8001", r"needs brackets, as in \[::1\]:8001"),
        ("fd00::5:17480", "needs brackets"),
        (":7480", "it has no host"),
        ("tcp://*:7480", "0.0.0.0:7480 to listen"),
        ("a:1/metrics", "write HOST:PORT"),
    ],
)
def test_a_mistake_in_an_address_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_address(text)


FLAGS = [
    (name, flag.opts[0], flag.metavar)
    for name, command in COMMANDS.items()
    for flag in command.params
    if flag.metavar in ("SIZE", "ADDRESS", "H:P", "H:P,...") or flag.opts == ["--host"]
]


@pytest.mark.parametrize(("command", "flag", "kind"), FLAGS)
def test_every_size_and_address_flag_names_itself_and_the_cause(command, flag, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    monkeypatch.delenv("KVCAIRN_CACHE", raising=False)
    trace = tmp_path / "trace"
    trace.write_text('{"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [1]}')
    others = {
        "serve": [tmp_path, "--port", 0],
        "route": ["127.0.0.1:1"],
        "drain": ["127.0.0.1:1"],
        "replay": [trace],
        "record": [tmp_path / "new"],
        "explain": ["id"],
        "purge": ["--all"],
        "bench": ["--tokens", 64],
    }.get(command, [])
    others += ["--disk", tmp_path / "disk"] * (flag == "--disk-size")
    others += ["--s3", "s3://bucket"] * (flag == "--s3-size")
    noun = "a size" if kind == "SIZE" else "an address"
    with pytest.raises(Failure, match=f"^{flag}: '8 x' is not {noun}: write"):
        COMMANDS[command].main([*map(str, others), flag, "8 x"], standalone_mode=False)

"""Clients choose the names of models, engines, pods and runs. Wherever they are shown, they stay text."""

import dataclasses
import json
import logging
import os
import pty
import re
import subprocess
import sys

import pytest

from kvcairn_cli import main
from tests.support import HYBRID, Run, http_get, metric, wait_for
from tests.support.clusters import cli

NAME = "../[bold]<b>\x1b[2J\x9b\n\"'\\\u202e"
SHOWN = "../[bold]<b>?[2J??\"'\\?"


@pytest.fixture
def named(node, connect, monkeypatch):
    monkeypatch.setenv("POD_NAME", NAME)
    cache, space, run = connect(node, engine=NAME), dataclasses.replace(HYBRID, model=f"{NAME}@1"), Run(40)
    cache.announce(space, "uncached", NAME)
    run.store(cache, space, run=NAME)
    cache.match(space, run.tokens, request_id=NAME).close()
    wait_for(lambda: metric(node, "lookups_total"))
    wait_for(lambda: [seen for seen in node.services.engines.connected() if seen.engine.level == "uncached"])
    return "--cache", node.address


def is_text(printed):
    return all(line.isprintable() and not line.startswith("\"'") for line in printed.split("\n"))


def test_in_commands_and_metrics(named, node):
    for arguments, times in [
        (["status"], 6),
        (["doctor"], 3),
        (["explain", NAME], 6),
    ]:
        printed = cli(*arguments, *named, fails=arguments == ["doctor"])
        assert is_text(printed) and printed.count(SHOWN) == times, printed
    failure = cli("explain", "--tokens", "1", "--model", "other", *named, fails=True)
    assert is_text(failure) and "../[bold]<b>?[2J?" in failure
    (engine,) = cli("status", *named, "--json")["engines"]
    assert engine["engine"] == engine["pod"] == NAME
    assert is_text(http_get(f"{node.url}/metrics")) and metric(node, "prompt_tokens_total", model=SHOWN) == 40


def test_a_model_s_name_is_not_taken_for_a_tokenizer_s_path(named):
    assert "is not a model's name on the hub" in cli("explain", "--prompt", "Hi", *named, fails=True)


def test_in_top_on_a_terminal_where_a_node_s_error_is_shown(node):
    """rich draws it there."""
    script = (
        "from kvcairn_cli.admin import top; from kvcairn_cli.main import main; screen = top._screen; "
        f"top._screen = lambda remote, *rest: remote.errors.update(a={NAME!a}) or screen(remote, *rest); "
        "main()"
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", script, "top", "--cache", str(node.address), "--count", "1"]
    subprocess.run([*command, "--interval", "0.1"], stdout=theirs, check=True)
    os.close(theirs)
    with open(ours, "rb", 0) as terminal:
        assert f"a  unreachable: {SHOWN}" in terminal.read(1 << 16).decode()


def test_in_logs():
    record = logging.makeLogRecord({"msg": "engine %s", "args": (NAME,)})
    assert main._LogLines().format(record) == f"engine {SHOWN}"


def test_on_the_dashboard(named, stack):
    command = [sys.executable, "-m", "kvcairn_cli", "dashboard", *map(str, named)]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    url = re.search(r"http://\S+", process.stdout.readline())[0]
    assert json.loads(http_get(f"{url}data"))["tables"]["engines"] == [[NAME, NAME, "default", "uncached"]]
    # Names reach the page only as data, and its script has no way to make markup of a string.
    assert not re.search(r"bold\]|HTML|document\.write|eval\(|DOMParser", http_get(url))

"""A command that runs until it is stopped ends at one signal, wherever that finds it."""

import signal
import subprocess
import sys

import pytest

# `question` is the first that the command asks the nodes from within its loop.
SIGNAL_WHERE_EXCEPTIONS_ARE_DROPPED = """
import contextlib, itertools, signal
from kvcairn_cli.admin.remote import Remote
from kvcairn_cli.main import main
from kvcairn_cli.common.signals import clean_up_on_sigterm

ask, questions = Remote.ask, itertools.count(1)

def ask_with_a_signal(*arguments, **options):
    if next(questions) == {question}:
        with contextlib.suppress(BaseException):
            signal.raise_signal({number})
    return ask(*arguments, **options)

Remote.ask = ask_with_a_signal
clean_up_on_sigterm()  # As under kubectl.
main()
"""


@pytest.mark.parametrize(
    ("arguments", "question", "number"),
    [
        (["dashboard"], 7, signal.SIGINT),
        (["dashboard"], 7, signal.SIGTERM),
        (["top", "--count=0", "--interval=0.1"], 3, signal.SIGINT),
        (["record", "trace.jsonl"], 3, signal.SIGTERM),
    ],
)
def test_a_signal_is_not_lost_with_its_exception(node, tmp_path, arguments, question, number):
    script = SIGNAL_WHERE_EXCEPTIONS_ARE_DROPPED.format(question=question, number=int(number))
    command = [sys.executable, "-c", script, *arguments, "--cache", str(node.address)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 128 + signal.SIGTERM)])
def test_a_signal_ends_top_in_a_call_that_blocks(node, stack, number, status):
    script = (
        "import signal, time; from kvcairn_cli.admin import top; from kvcairn_cli.main import main; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "  # A shell's background job ignores it.
        "top._screen = lambda *_: print(flush=True) or time.sleep(600); main()"
    )
    command = [sys.executable, "-c", script, "top", "--interval=0.1", "--cache", str(node.address)]
    top = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(top.kill)
    top.stdout.readline()
    top.send_signal(number)
    assert top.wait(60) == status

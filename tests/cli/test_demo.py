import gzip
import json
import os
import subprocess
import sys

import pytest

from kvcairn_cli.common.options import Failure
from kvcairn_cli.demo.command import Result
from kvcairn_cli.demo.dialogues import BUILT_IN, read_dialogues
from tests.cli.test_manual import check_promised_keys

CALL = {"id": "1", "type": "function", "function": {"name": "find_order", "arguments": '{"number": 7}'}}
MESSAGES = [
    {"role": "system", "content": "You help the customers of a bookshop."},
    {"role": "user", "content": "Where is order 7, for Zoë?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "shipped"},
    {"role": "assistant", "content": None},
    {"role": "user", "content": "Thank you."},
]
LINE = json.dumps({"messages": MESSAGES}, ensure_ascii=False)


def check_results(printed, models, turns):
    check_promised_keys("demo", json.loads(printed))
    results = json.loads(printed)["turns"]
    assert [result["model"] for result in results] == [model for model in models for _ in range(turns)]
    for number, result in enumerate(results):
        assert result["same_output"] is True
        if number % turns:  # Also the turn after the restart.
            assert results[number - 1]["prompt_tokens"] <= result["cached_tokens"] < result["prompt_tokens"]
        else:
            assert result["cached_tokens"] == 0


@pytest.mark.parametrize(("reused", "speed_up"), [(0, "-"), (90, "4.0x")])
def test_a_speed_up_is_shown_only_for_a_turn_that_reused_something(reused, speed_up):
    row = Result("model", 100, reused, 0.1, 0.4, True).row(1)
    assert row.split()[2:] == [str(reused), str(100 - reused), "0.100", "s", "0.400", "s", speed_up, "same"]


@pytest.mark.long
def test_the_demo_plays_a_user_s_dialogue_across_a_restart(tmp_path):
    (tmp_path / "mine.jsonl").write_text(json.dumps({"traj": MESSAGES}))
    arguments = ["demo", "--model", "seeded-qwen3.5", "--dialogues", tmp_path / "mine.jsonl", "--json"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # On a busy machine, more only spin for one another.
    command = [sys.executable, "-m", "kvcairn_cli", *arguments]
    result = subprocess.run(command, env=one_thread, capture_output=True, text=True)
    assert "node killed" in result.stderr
    check_results(result.stdout, ["seeded-qwen3.5"], 3)


@pytest.mark.parametrize(
    "data",
    [
        f"{LINE}\n{LINE}".replace('"assistant"', '" Assistant"').encode(),
        f"\ufeff{LINE}\r\n\r\n\ufeff{LINE}\r\n".encode(),
        gzip.compress(f"{LINE}\n{LINE}\n".encode()),
        json.dumps([{"traj": MESSAGES}, {"messages": MESSAGES}], indent=2).encode(),
    ],
    ids=["plain", "windows", "gzip", "indented list"],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    turns = [(MESSAGES[:2], MESSAGES[2]), (MESSAGES[3:4], None), (MESSAGES[5:], None)]
    assert [dialogue.turns for dialogue in read_dialogues(tmp_path / "file")] == [turns, turns]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no dialogue"),
        (f"{LINE}\n\n{{oops".encode(), "line 3: not JSON"),
        (f'{LINE}\n{{"text": "hi"}}'.encode(), 'line 2: expected .* "messages"'),
        (b'{"messages": [{"content": "hi"}]}', 'line 1: message 1 has no "role"'),
        (b'{"messages": [{"role": "system", "content": "hi"}]}', "nothing to answer"),
        (LINE.replace('"user"', '"critic"').encode(), "line 1: message 2 has the role 'critic'"),
        (f'[{LINE}, {{"conversations": [{{"from": "human"}}]}}]'.encode(), "item 2: message 1 has no"),
        (b'{"timestamp": 0, "hash_ids": []}', "kvcairn replay"),
        (LINE.encode("cp1252"), "line 1: not UTF-8"),
        (gzip.compress(LINE.encode())[:-9], "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(Failure, match=message):
        read_dialogues(tmp_path / "file")


SYSTEM, QUESTION, ANSWER = MESSAGES[0], MESSAGES[1], {"role": "assistant", "content": "On its way."}
SHAREGPT = [{"from": "human", "value": QUESTION["content"]}, {"from": "gpt", "value": ANSWER["content"]}]


def read(tmp_path, *values):
    (tmp_path / "file").write_text("\n".join(map(json.dumps, values)))
    return read_dialogues(tmp_path / "file")


@pytest.mark.parametrize(
    ("value", "turn"),
    [
        ([{"id": "a", "conversations": SHAREGPT}], ([QUESTION], ANSWER)),
        (SHAREGPT, ([QUESTION], ANSWER)),
        ({"system": SYSTEM["content"], "conversations": SHAREGPT, "tools": ""}, ([SYSTEM, QUESTION], ANSWER)),
        ({"conversation": [QUESTION, ANSWER]}, ([QUESTION], ANSWER)),
        ({"custom_id": "a", "body": {"messages": [QUESTION]}}, ([QUESTION], None)),
        ({"prompt": QUESTION["content"]}, ([QUESTION], None)),
    ],
    ids=["ShareGPT", "bare list", "LLaMA-Factory", "LMSYS", "batch", "vLLM's custom"],
)
def test_other_tools_dialogues_are_read(tmp_path, value, turn):
    assert read(tmp_path, value) == [(1, [turn], None)]


@pytest.mark.parametrize("tools", [{"functions": [{"name": "find"}]}, {"tools": '[{"name": "find"}]'}])
def test_older_forms_of_tools_and_calls_are_kept(tmp_path, tools):
    reply = {"role": "assistant", "function_call": CALL["function"]}
    (dialogue,) = read(tmp_path, {"messages": [QUESTION, reply], **tools})
    assert dialogue.tools == [{"type": "function", "function": {"name": "find"}}]
    assert dialogue.turns[0].reply["tool_calls"][0]["function"] == CALL["function"]


def test_a_dialogue_with_nothing_to_answer_costs_only_itself(tmp_path):
    values = {"messages": [SYSTEM, ANSWER]}, {"conversations": []}, {"messages": MESSAGES}
    assert [dialogue.number for dialogue in read(tmp_path, *values)] == [3]


def test_the_built_in_dialogue_has_tool_calls_and_replies_of_the_model_s_own():
    (dialogue,) = read_dialogues(BUILT_IN)
    assert [turn.reply is None for turn in dialogue.turns].count(True) == 5
    assert len(dialogue.turns) == 8

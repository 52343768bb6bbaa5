import gzip
import json
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from kvcairn_cli.common.options import Failure
from kvcairn_cli.main import make_app
from kvcairn_cli.replay.traces import TimeUnit, read_trace
from tests.support import ATTENTION, HYBRID, Run, metric, wait_for
from tests.support.clusters import cli

# The second finds two blocks, the third all of the first with its tail, and the fourth nothing.
REQUESTS = [
    {"timestamp": 0, "input_length": 1100, "output_length": 9, "hash_ids": [1, 2, 3]},
    {"timestamp": 10, "input_length": 2048, "output_length": 9, "hash_ids": [1, 2, 4, 5]},
    {"timestamp": 20, "input_length": 1100, "output_length": 9, "hash_ids": [1, 2, 3]},
    {"timestamp": 30, "input_length": 1024, "output_length": 9, "hash_ids": [6, 2]},
]
LINES = [json.dumps(request) for request in REQUESTS]
TEXT = "\n".join(LINES)
ASKED = 1100 + 2048 + 1100 + 1024


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace.jsonl").write_text(TEXT)
    return tmp_path / "trace.jsonl"


def test_the_hit_rate_is_tokens_matched_over_input_tokens_and_falls_with_the_capacity(trace, tmp_path):
    result = cli("replay", trace, "--capacity-tokens", 4096, "--json", "--plot", tmp_path / "plot.svg")
    assert (result["hit_rate"], result["requests"]) == ((1024 + 1100) / ASKED, 4)
    assert result["curve"]["lru"][0] == result["curve"]["learned"][0] == 2048 / ASKED
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall("{*}polyline")) == 3
    assert "Hit rate 19.4%: 1,024 of 5,272 tokens" in cli("replay", trace, "--capacity-tokens", 512)


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(TEXT.encode()),
        TEXT.encode("utf-8-sig"),
        gzip.compress(("\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig")),
        "\n".join(reversed(LINES[1:])).join([LINES[0] + "\n", ""]).encode(),
        json.dumps(REQUESTS, indent=2).encode(),
        re.sub(r"\d+", r'"\g<0>"', TEXT).encode(),
    ],
    ids=["gzip", "mark", "all at once", "out of order", "as a list", "numbers as text"],
)
def test_how_a_file_was_saved_makes_no_difference(trace, tmp_path, data):
    (tmp_path / "other").write_bytes(data)
    stored = [[(use.time, use.chain) for use in read_trace([path])] for path in (tmp_path / "other", trace)]
    assert stored[0] == stored[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 5, "input_le', "not JSON"),
        ('{"timestamp": 5, "input_length": 9}', "hash_ids"),
        ('{"timestamp": 5, "input_length": -9, "hash_ids": []}', "input_length"),
        ('{"timestamp": 5, "input_length": 9000, "hash_ids": [1]}', "--block-tokens"),
        ('{"block_size": 64, "requests": [{"t": 1}]}', "request 1"),
        ("7", "expected an object"),
        (f"[{LINES[0]}, 7]", "item 2: expected an object"),
        ('{"conversations": []}', "kvcairn demo"),
    ],
)
def test_a_bad_line_is_named_by_its_number(trace, line, cause):
    trace.write_bytes("\r\n".join([LINES[0], "", line, LINES[1]]).encode())
    with pytest.raises(Failure, match=f"line 3: .*{cause}"):
        read_trace([trace])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        (TEXT.encode("utf-16"), "saved as UTF-8"),
        (b"PAR1\x15\x04\x15\xe0", "give JSON or JSON lines"),
    ],
)
def test_a_file_that_is_no_json_is_refused_with_the_cause(trace, data, cause):
    trace.write_bytes(data)
    with pytest.raises(Failure, match=cause):
        read_trace([trace])


def write(trace, requests):
    trace.write_text("\n".join(map(json.dumps, requests)))
    return [trace]


@pytest.mark.parametrize(
    ("block", "fields"),
    [
        (16, lambda t, n, ids: {"chat_id": 1, "timestamp": t, "input_length": n, "hash_ids": ids}),
        (256, lambda t, n, ids: {"timestamp": t, "seq_len": n, "chunk_size": 256, "chunk_hashes": ids}),
        (512, lambda t, n, ids: {"created_time": 1000 * t, "input_tokens": n, "hash_ids": ids}),
    ],
    ids=["Bailian", "LMCache", "Dynamo"],
)
@pytest.mark.parametrize("name", [int, hex])
def test_each_tool_s_trace_is_read_in_its_own_units(trace, block, fields, name, capsys):
    requests = [(0, [1, 2]), (2.5, [1, 2, 3]), (4, [1, 4])]
    write(trace, [fields(time, block * len(ids) + 1, list(map(name, ids))) for time, ids in requests])
    assert [use.time for use in read_trace([trace])[::2]] == [0, 2.5, 4]
    make_app()(["replay", str(trace), "--capacity-tokens", "9999", "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["matched_tokens"] == 3 * block


def test_lmcache_s_models_share_nothing(trace):
    lookup = {"timestamp": 1, "seq_len": 256, "chunk_size": 256, "chunk_hashes": ["0xab"]}
    uses = read_trace(write(trace, [lookup | {"model_name": name} for name in "aab"]))
    assert uses[0].chain == uses[2].chain != uses[4].chain


@pytest.mark.parametrize("start", [0.25, 1_750_000_000])
def test_times_that_may_be_seconds_are_not_guessed(trace, start):
    files = write(trace, [REQUESTS[0] | {"timestamp": start + later} for later in (0, 3)])
    with pytest.raises(Failure, match="--time-unit s or ms"):
        read_trace(files)
    assert read_trace(files, time_unit=TimeUnit.SECONDS)[-1].time == start + 3
    assert read_trace(files, time_unit=TimeUnit.MILLISECONDS)[-1].time == (start + 3) / 1000


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "give one of"),
        (("--capacity", "1Gi"), "--capacity-tokens"),
        (("--capacity-tokens", 10**12), "at most"),
        (("--capacity-tokens", 1000, "--plot", "trace.jsonl"), ".svg"),
    ],
)
def test_a_capacity_that_does_not_fit_gives_one_message(trace, flags, cause):
    (line,) = cli("replay", trace, *flags, fails=True).splitlines()
    assert cause in line


def test_agents_share_blocks_with_their_subagents_and_not_with_each_other(tmp_path):
    helper = {"t": 5, "requests": [{"t": 1, "in": 192, "out": 3, "hash_ids": [1, 2, 9]}]}
    agent = {"block_size": 64, "requests": [{"t": 0, "in": 128, "out": 3, "hash_ids": [1, 2]}, helper]}
    for name in ("one.json", "two.json"):
        (tmp_path / name).write_text(json.dumps(agent))
    assert cli("replay", tmp_path, "--capacity-tokens", 10_000, "--json")["hit_rate"] == 128 / 320


def test_it_drives_a_live_node_and_leaves_it_empty(trace, node_process):
    node = node_process()
    result = cli("replay", trace, "--cache", node.address, "--json")
    assert result["matched_tokens"] == metric(node, "hit_tokens_total") == 2048
    assert metric(node, "tier_used_bytes") == 0


def test_a_recorded_trace_replays_to_the_live_hit_rate_and_foretells_a_larger_node(
    node_process, connect, tmp_path
):
    node, file = node_process("--policy", "lru", "--host-memory", "4Mi"), tmp_path / "live.jsonl.gz"
    command = [sys.executable, "-m", "kvcairn_cli", "record", file, "--cache", node.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as recording:
        assert "Recording from 1 node" in recording.stderr.readline()
        assert "another recording" in cli("record", tmp_path / "second", "--cache", node.address, fails=True)
        cache, runs, found = connect(node), [Run(200, seed) for seed in range(16)], 0
        order = [(length, n) for length in (130, 165, 200) for n in [*range(16), 13, 14]]
        for length, number in order:
            run, space = runs[number], (ATTENTION, HYBRID)[number % 2]
            with cache.match(space, run.tokens[:length]) as hit:
                found += hit.length
                hit.load()
            run.store(cache, space, length)
        asked = sum(length for length, _ in order)
        wait_for(lambda: metric(node, "asked_tokens_total") == asked)
        recording.send_signal(signal.SIGTERM)
        assert f"{2 * len(order)} lookups and stores" in recording.communicate()[0]

    same, larger = (
        cli("replay", file, "--capacity", n, "--policy", "lru", "--json") for n in ("4Mi", "16Mi")
    )
    assert same["input_tokens"] == asked
    assert same["hit_rate"] == pytest.approx(found / asked, abs=0.01)
    assert larger["hit_rate"] > same["hit_rate"] + 0.2

    wait_for(lambda: metric(node, "loaded_tokens_total") == found)
    advice = cli("status", "--cache", node.address, "--json")["sizing"]
    assert advice["1"] == pytest.approx(found / asked, abs=0.01)
    assert advice["4"] == pytest.approx(larger["hit_rate"], abs=0.03)
    from_metrics = metric(node, "recent_hit_tokens", capacity="4") / metric(node, "recent_asked_tokens")
    assert from_metrics == pytest.approx(advice["4"], abs=0.001)
    assert f"{advice['4']:.0%} at 4x" in cli("status", "--cache", node.address)
    assert "cannot write" in cli("record", file, "--cache", node.address, fails=True)

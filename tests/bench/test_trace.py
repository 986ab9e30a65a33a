import asyncio
import json
import os
import random

import pytest
from typer.testing import CliRunner

from tests.support.redis_server import free_port
from warmchat import cli
from warmchat.bench.run import run_trace
from warmchat.bench.targets import BenchError
from warmchat.bench.trace import run
from warmchat.bench.trace.file import TracedRequest, read_trace
from warmchat.bench.trace.rates import best, next_rate
from warmchat.bench.trace.replay import Replay, percentile, replay
from warmchat.bench.trace.run import TraceSetup
from warmchat.bench.trace.sampling import possible_share, sample
from warmchat.bench.trace.workload import Lexicon, Request, ScaledTrace, Workload

LEXICON = Lexicon(tuple(f" w{number}" for number in range(10, 70)), 1)


def traced(timestamp, hash_ids, output_length=64):
    lengths = {"input_length": 512 * len(hash_ids), "output_length": output_length}
    return {"timestamp": timestamp, **lengths, "hash_ids": hash_ids}


def write(path, requests):
    path.write_text("".join(f"{json.dumps(request)}\n" for request in requests))
    return path


def conversations(count):
    """Each begins with the same block, and has up to 4 turns, far apart in time."""
    rng, requests = random.Random(0), []
    for number in range(1, count + 1):
        for turn in range(rng.randint(1, 4)):
            blocks = [0, *range(100 * number, 100 * number + 3 * (turn + 1))]
            requests.append(TracedRequest(**traced(number + turn * count / 4, blocks)))
    return sorted(requests, key=lambda request: request.timestamp)


def test_a_trace_is_read_in_order_of_arrival_as_windows_saves_it(tmp_path):
    lines = [json.dumps(traced(5, [1]) | {"note": "é"}, ensure_ascii=False), "", json.dumps(traced(2.5, [1, 2]))]
    (tmp_path / "trace").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert [(each.timestamp, each.hash_ids) for each in read_trace(tmp_path / "trace")] == [(2.5, (1, 2)), (5, (1,))]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"timestamp": 1', "expected one JSON object on each line"),
        (b"[1]", "expected one JSON object on each line"),
        (b"\xff", "expected UTF-8"),
        (b'{"timestamp": 1}', "input_length: Field required"),
        (json.dumps(traced(-1, [1])).encode(), "timestamp: .* got -1"),
        (json.dumps(traced(1, [1, "x"])).encode(), "hash_ids.1: .* got 'x'"),
        (json.dumps(traced(1, [1]) | {"input_length": 513}).encode(), "hash_ids: expected 2, .* got 1"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (tmp_path / "trace").write_bytes(json.dumps(traced(0, [1])).encode() + b"\n\n" + line)
    with pytest.raises(BenchError, match=f"trace, line 3: {words}"):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--trace", "missing"], "cannot read missing"),
        (["--trace", os.devnull], "has no request rate"),
        (["--trace", "any", "--trace-rate", "0"], "--trace-rate: expected a number above 0"),
        (["--trace", "any", "--history", "2000"], "--history does not go with --trace"),
        (["--trace-block", "16"], "--trace-block needs --trace"),
    ],
)
def test_a_bad_flag_is_named(flags, words):
    result = CliRunner().invoke(cli.app, ["bench", *flags])
    assert (result.exit_code, words in result.output) == (1, True)


def test_a_sample_shares_as_much_as_the_whole_trace():
    trace = conversations(400)
    drawn = sample(trace, 50, trace)
    assert len(drawn) == 50
    assert possible_share(drawn) == pytest.approx(possible_share(trace), abs=0.02)
    assert possible_share(trace[:50]) < 0.6 * possible_share(trace)


def test_prompts_share_the_blocks_that_the_trace_says():
    requests = [traced(0, [1, 2]), traced(10, [1, 3]), traced(40, [1, 2, 4], 160), traced(50, [*range(9)])]
    scaled = ScaledTrace([TracedRequest(**each) for each in requests], 10, 16, 100, LEXICON)
    workload = scaled.workload("seed")
    first, second, third = (workload.prompt(request).split() for request in workload.requests)
    assert (scaled.too_long, len(first), len(second), len(third)) == (1, 32, 32, 48)
    assert first == third[:32] and first[:16] == second[:16] and first[16] != second[16]
    assert workload.reusable_tokens() == 16 + 32
    assert [(request.arrival, request.reply_tokens) for request in workload.requests] == [(0, 2), (0.5, 2), (2, 5)]
    assert scaled.workload("another").requests[0].words != workload.requests[0].words


def test_a_percentile_is_one_of_the_values():
    values = range(200, 0, -1)
    assert (percentile(values, 50), percentile(values, 99), percentile([7], 99)) == (100, 198, 7)


@pytest.mark.parametrize("highest", [0.3, 1, 2.9, 40])
def test_the_search_ends_close_below_the_highest_rate(highest):
    replays, rate = [], 1.0
    while rate:
        replays.append(Replay(rate, was_too_slow=rate > highest))
        rate = next_rate(replays)
    assert highest / 1.2 <= best(replays).rate <= highest


@pytest.mark.parametrize("stuck", [1, 2])
async def test_a_replay_is_given_up_once_more_than_one_in_a_hundred_is_late(stuck):
    class Server:
        async def continue_text(self, prompt, tokens, timed):
            if tokens <= stuck:
                await asyncio.sleep(0.1 if stuck == 1 else 3600)
            timed.arrivals.append(timed.sent + (tokens <= stuck))

    workload = Workload(LEXICON, [Request(0, b"\0", tokens) for tokens in range(1, 101)])
    assert (await replay(Server(), workload, 1, 0.05)).held == (stuck == 1)


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "REST_SECONDS", 0)
    return write(tmp_path / "trace.jsonl", [request.model_dump() for request in conversations(8)])


async def test_a_server_and_its_peer_replay_the_same_requests(start_server, trace, tmp_path, capsys):
    ours = await start_server(api_key=["k"], kv_memory="1MB", context=512, host_cache="16MB")
    peer = f"http://127.0.0.1:{(await start_server(data_dir=tmp_path / 'peer')).port}"
    await run_trace(ours.url, "k", [peer], None, 1, TraceSetup(trace, 200, 32, (50,)), tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    facts, measures = report["trace"], {each["measure"]: each["servers"] for each in report["measures"]}
    assert (report["format"], facts["requests"]) == (1, len(read_trace(trace)))
    assert facts["working_set_tokens"] > 2 * report["server"]["cache_tokens"]
    possible = measures["the most reuse possible at 50 requests/s"]["warmchat"]["median"]
    assert possible == pytest.approx(100 * possible_share(read_trace(trace)), abs=1)
    reused = measures["tokens reused at 50 requests/s"]
    assert reused["warmchat"]["median"] > 0.5 * possible
    assert reused[peer]["rounds"][0]["prompt_tokens"] == facts["prompt_tokens"]
    assert reused["warmchat"]["rounds"][0]["completion_tokens"] == facts["reply_tokens"]
    assert measures["first token at 50 requests/s, 99th percentile"][peer]["ratio"] > 0
    assert "gap at 50 requests/s, median" in capsys.readouterr().out


async def test_a_limit_that_no_rate_holds_is_reported(start_server, trace, capsys):
    server = await start_server()
    await run_trace(server.url, None, [], None, 1, TraceSetup(trace, 4, 8, limit=1e-6), None)
    assert "none held" in capsys.readouterr().out


async def test_a_peer_that_is_down_is_named_before_any_replay(start_server, trace, capsys):
    server, url = await start_server(), f"http://127.0.0.1:{free_port()}"
    with pytest.raises(BenchError, match=f"the peer at {url} failed"):
        await run_trace(server.url, None, [url], None, 1, TraceSetup(trace, 4, 8), None)
    assert "requests/s" not in capsys.readouterr().err

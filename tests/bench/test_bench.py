import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.redis_server import free_port
from warmchat.bench import editing, keeping_warm, reading_ahead, run
from warmchat.bench.report import summarise
from warmchat.bench.samples import Sample, Setup
from warmchat.bench.scenarios import one_reply
from warmchat.bench.targets import BenchError, Native, Timed
from warmchat.sessions import read_ahead


class Completions(BaseHTTPRequestHandler):
    """Offers to keep a connection alive, and then drops its second request, as a server's idle timeout can."""

    protocol_version = "HTTP/1.1"
    has_answered = False

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        if self.has_answered or len(self.server.requests) > self.server.answers:
            self.close_connection = True
            return
        self.has_answered = True
        chunks = [
            {"choices": [{"delta": delta}]} for delta in ({"role": "assistant"}, {"content": "a"}, {"content": "b"})
        ]
        chunks.append({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}})
        events = [f"data: {data}\n\n".encode() for data in [*map(json.dumps, chunks), "[DONE]"]]
        self.send_response(200)
        self.send_header("content-length", sum(map(len, events)))
        self.end_headers()
        for event in events:
            self.wfile.write(event)
            time.sleep(0.002)


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.requests, server.answers = [], math.inf
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


async def test_every_scenario_runs_on_both_servers(start_server, peer, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run, "REST_SECONDS", 0)
    server, url = await start_server(delay=0.001), f"http://127.0.0.1:{peer.server_port}"
    await run.run_bench(server.url, None, [f"{url}/v1"], None, [], 2, Setup(1000, 100), tmp_path / "out.json")
    measures = json.loads((tmp_path / "out.json").read_text())["measures"]
    assert len(measures) == 6
    assert all(len(result["rounds"]) == 2 for measure in measures for result in measure["servers"].values())
    cold, warm = (measure["servers"]["warmchat"]["rounds"][1] for measure in measures[1:3])
    assert cold["cached_tokens"] < 20
    assert 850 < cold["prompt_tokens"] < warm["cached_tokens"] < 1150
    follow_up = next(request for request in peer.requests if len(request["messages"]) > 1)
    assert follow_up["messages"][1] == {"role": "assistant", "content": "ab"}
    assert "x as fast" in capsys.readouterr().out
    assert (await server.http.get("/v1/sessions")).json()["sessions"] == []


async def test_edits_replace_the_same_messages_on_both_servers(start_server, peer, tmp_path, monkeypatch):
    monkeypatch.setattr(editing, "IDLE_SECONDS", 0)
    server, url = await start_server(), f"http://127.0.0.1:{peer.server_port}"
    await run.run_bench(server.url, None, [url], None, ["edit"], 1, Setup(1000, 100), tmp_path / "out.json")
    assert [len(request["messages"]) // 2 for request in peer.requests[-4:]] == [8, 8, 6, 1]
    measures = json.loads((tmp_path / "out.json").read_text())["measures"]
    follow_up, again, third, eighth = (each["servers"]["warmchat"]["rounds"][0]["prompt_tokens"] for each in measures)
    assert follow_up == again > third > 2 * eighth


async def test_a_server_can_be_its_own_peer_without_reading_from_its_own_cache(start_server, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "REST_SECONDS", 0)
    server = await start_server(api_key=["k"])
    peers = [f"http://127.0.0.1:{server.port}/v1"]
    await run.run_bench(server.url, "k", peers, None, ["long"], 2, Setup(1000, 100), tmp_path / "out.json")
    cold, warm = (measure["servers"] for measure in json.loads((tmp_path / "out.json").read_text())["measures"][:2])
    assert len(cold) == 2
    for name in cold:
        assert all(each["cached_tokens"] < 20 for each in cold[name]["rounds"])
        assert all(850 < each["cached_tokens"] < each["prompt_tokens"] - 100 for each in warm[name]["rounds"])


async def test_the_warm_scenarios_measure_what_they_say(start_server, peer, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "REST_SECONDS", 0)
    monkeypatch.setattr(keeping_warm, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(keeping_warm, "ROTATION", 8)
    monkeypatch.setattr(reading_ahead, "TURNS", 2)
    monkeypatch.setattr(read_ahead, "PAUSE_SECONDS", 0.002)
    server = await start_server(delay=0.001, no_read_ahead=False, disk_cache="64MB", kv_memory="2MB", context=2048)
    names, setup = [name for name in run.SCENARIOS if name not in run.USUAL], Setup(600, 80, 400, restart="true")
    (tmp_path / "prompts").write_text('\ufeff{"turns": ["from a file"]}\r\n\r\nplain\r\n')
    url = f"http://127.0.0.1:{peer.server_port}"
    await run.run_bench(server.url, None, [url], None, names, 1, setup, tmp_path / "out.json", tmp_path / "prompts")
    ours = {
        each["measure"]: each["servers"]["warmchat"]
        for each in json.loads((tmp_path / "out.json").read_text())["measures"]
    }
    assert ours["history reused, 8 sessions in rotation"]["median"] > 95
    assert ours["first token on returning after eviction"]["rounds"][0]["cached_tokens"] > 500
    assert ours["first token of a new session with that prompt"]["rounds"][0]["cached_tokens"] > 250
    assert ours["decode, open chat"]["baseline"] == "decode, open chat, plain"
    assert ours["total of 8 open chats at once"]["baseline"] == "total of 8 open chats at once, plain"
    assert ours["decode, open chat at 600"]["rounds"][0]["completion_tokens"] > 1
    assert 1 <= ours["the first 24 tokens, after a pause"]["rounds"][0]["completion_tokens"] <= 24
    assert {"from a file", "plain"} <= {request["messages"][0]["content"] for request in peer.requests}


async def test_a_peer_that_is_down_is_named(start_server):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(BenchError, match=f"the peer at {url} failed"):
        await run.run_bench((await start_server()).url, None, [url], None, ["short"], 1, Setup(100, 4), None)


async def test_a_peer_that_dies_leaves_what_was_measured(start_server, peer, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run, "REST_SECONDS", 0)
    peer.answers = 3  # its warm-up and two rounds
    server, url = await start_server(delay=0.001), f"http://127.0.0.1:{peer.server_port}"
    with pytest.raises(BenchError, match=f"the peer at {url} failed"):
        await run.run_bench(server.url, None, [url], None, ["short"], 5, Setup(100, 20), tmp_path / "out.json")
    (measure,) = json.loads((tmp_path / "out.json").read_text())["measures"]
    assert [len(result["rounds"]) for result in measure["servers"].values()] == [3, 2]
    assert "decode, short chat" in capsys.readouterr().out


def test_a_ratio_above_one_means_that_warmchat_is_faster():
    def samples(unit, ours, theirs):
        return {
            name: [Sample("", unit, value, {}) for value in values] for name, values in (("us", ours), ("peer", theirs))
        }

    wait, rate = summarise(
        {"wait": samples("ms", [1, 2, 90], [6]), "rate": samples("tokens/s", [1, None, 3], [4])}, "us"
    )
    assert (wait["servers"]["peer"]["ratio"], rate["servers"]["peer"]["ratio"]) == (3, 0.5)
    assert (wait["servers"]["us"]["min"], wait["servers"]["us"]["max"]) == (1, 90)


def test_decode_speed_leaves_out_the_first_token():
    timed = Timed(sent=10, arrivals=[12, 12.5, 13], completion_tokens=21)
    assert (timed.first_token_ms(), timed.decode_rate()) == (2000, 20)


async def test_a_reply_that_is_all_reasoning_is_timed(start_server):
    server = await start_server(delay=0.002)
    timed = await one_reply(Native(server.url, None, server.http), f"say <think>{'hm' * 50}</think>Yes", 80)
    assert timed.first_token_ms() > 0 and timed.completion_tokens == 80


async def test_the_templates_opening_stays_cached_as_it_does_on_a_peer(start_server, tmp_path):
    server = await start_server()
    await run.run_bench(server.url, None, [], None, ["long"], 1, Setup(600, 4), tmp_path / "out.json")
    cold = json.loads((tmp_path / "out.json").read_text())["measures"][0]["servers"]["warmchat"]["rounds"][0]
    assert 0 < cold["cached_tokens"] < 20

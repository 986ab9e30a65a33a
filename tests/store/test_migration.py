import asyncio

from typer.testing import CliRunner

from tests.support.wire import Wire
from warmchat.cli import app

KEYS = {"api_key": ["ann=a", "bob/é=b"]}


async def migrate(folder, redis_server):
    arguments = ["migrate", "--data-dir", str(folder), "--redis-url", redis_server.url, "--redis-prefix", "moved"]
    return await asyncio.to_thread(CliRunner().invoke, app, arguments)


async def test_sessions_move_whole_with_their_cursors_keys_and_running_replies(start_server, redis_server, tmp_path):
    async def seen(server, token):
        headers = {"Authorization": f"Bearer {token}"}
        return [(await server.http.get(path, headers=headers)).json() for path in ("/v1/sessions", "/v1/sessions/s")]

    server = await start_server(delay=0.002, **KEYS)
    ann, bob = [await Wire.open(server, token=token) for token in "ab"]
    for index in range(4):
        await ann.turn(f"say 🦩{index}", turn=f"t{index}")
    before, text = await seen(server, "a"), "word " * 40
    turn = await bob.start(f"say {text}", max_tokens=300)
    await bob.expect("delta")
    assert "another server is using" in (await migrate(tmp_path / "data", redis_server)).output
    await server.stop()
    await bob.closed()
    assert (await migrate(tmp_path / "data", redis_server)).output.startswith("2 sessions copied, and 0 ")
    assert (await migrate(tmp_path / "data", redis_server)).output.startswith("0 sessions copied, and 2 ")

    server = await start_server(redis_url=redis_server.url, redis_prefix="moved", **KEYS)
    assert await seen(server, "a") == before
    ann = await Wire.open(server, token="a", cursor=ann.events[-2]["cursor"])
    assert ann.ready["resumed"] and (await ann.refused("say 🦩0", turn="t0"))["code"] == "duplicate_turn"
    resumed = await Wire.open(server, token="b", cursor=bob.events[-1]["cursor"])
    assert (await resumed.done(turn))["content"] == bob.text(turn) + resumed.text(turn) == text
    again = await migrate(tmp_path / "data", redis_server)
    assert again.exit_code == 1 and "1 were left out" in again.output and "bob/é/s" in again.output
    assert (await server.stored("s", "bob/é")).messages[-1]["content"] == text


async def test_a_folder_without_a_store_is_refused_and_left_alone(redis_server, tmp_path):
    result = await migrate(tmp_path / "nothing", redis_server)
    assert result.exit_code == 1 and "no sessions.sqlite" in result.output
    assert not (tmp_path / "nothing").exists()

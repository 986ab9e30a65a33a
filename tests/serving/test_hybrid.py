"""A hybrid behind the real server, with a template that drops old reasoning as Qwen3.5's does."""

import shutil

import pytest

from tests.support.models import save_tiny_model
from tests.support.servers import scrape
from warmchat.client import connect
from warmchat.serving.load.loading import load_model

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
)
SYSTEM = {"role": "system", "content": "Rain falls on the old roof and runs into the street. " * 6}
LONG_TEXT = "the quick brown fox jumps over a lazy dog; " * 4
NEAR = 64  # tokens


@pytest.fixture
def start_hybrid(start_server, tmp_path):
    save_tiny_model(folder := tmp_path / "model", "qwen3_5_text")
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    async def start():
        given = {"model": str(folder), "device": "cpu", "threads": 1, "disk_cache": "64MB"}
        server = await start_server(load=load_model, **given)
        await server.backend.loading
        return server

    return start


async def test_a_session_resumes_near_an_edit_after_a_restart_and_is_deleted_with_its_states(start_hybrid, tmp_path):
    server, options = await start_hybrid(), {"max_tokens": 4}
    async with connect(server.url, "s") as chat:
        replies = [await (await chat.send(f"{number} {LONG_TEXT}", options=options)).result() for number in range(4)]
    assert (await scrape(server))["checkpoint_bytes device"] > 0
    await server.stop()

    server = await start_hybrid()
    async with connect(server.url, "s") as chat:
        usage = (await (await chat.send("no", parent=replies[1]["id"], options=options)).result())["usage"]
    assert usage["prompt_tokens"] - NEAR <= usage["cached_tokens"] > NEAR
    assert (await scrape(server))["checkpoint_hits_total disk"] == 1
    (await server.http.delete("/v1/sessions/s")).raise_for_status()
    assert not [path for path in (tmp_path / "cache/kv").rglob("*") if path.is_file()]


async def test_a_system_prompt_that_ends_with_the_time_is_warm_from_the_third_request_on(start_hybrid):
    server = await start_hybrid()

    async def answer(minute):
        system = SYSTEM | {"content": f"{SYSTEM['content'] * 4}It is 12:0{minute}. {LONG_TEXT}"}
        request = {"messages": [system, {"role": "user", "content": "Lights on"}], "max_tokens": 8, "logprobs": True}
        return (await server.http.post("/v1/chat/completions", json=request | {"temperature": 0})).json()

    answers = [await answer(minute) for minute in range(4)]
    cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in answers]
    shared = len(server.generator.model.vocabulary.encode(SYSTEM["content"] * 4))
    assert cached[:2] == [0, 0] and min(cached[2:]) > shared - 32
    await server.stop()
    server = await start_hybrid()
    warm = await answer(9)
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > shared - 32
    await server.stop()
    shutil.rmtree(server.backend.settings.cache_dir / "kv")
    server = await start_hybrid()
    assert (await answer(9))["choices"] == warm["choices"]


async def test_chat_completions_find_the_boundaries_of_a_resent_history(start_hybrid):
    server = await start_hybrid()
    history = [SYSTEM, {"role": "user", "content": LONG_TEXT}, {"role": "assistant", "content": LONG_TEXT}]

    async def usage(earlier, text):
        request = {"model": "m", "messages": [*earlier, {"role": "user", "content": text}], "max_tokens": 2}
        return (await server.http.post("/v1/chat/completions", json=request)).json()["usage"]

    await usage(history, LONG_TEXT)
    for earlier in (history, [SYSTEM]):
        counts = await usage(earlier, "no")
        assert counts["prompt_tokens"] - NEAR <= counts["prompt_tokens_details"]["cached_tokens"] > NEAR

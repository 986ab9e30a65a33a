"""`POST /v1/responses/compact`."""

import openai
import pytest

from tests.support.sdk import sdk
from warmchat.prompt.summaries import INTRODUCTION

HISTORY = [{"role": role, "content": f"M{n:02} ".ljust(100, "x")} for n, role in enumerate(["user", "assistant"] * 20)]


async def test_the_output_stands_for_a_conversation_longer_than_the_context(start_server):
    server = await start_server(context=2048)
    client, items = sdk(server), [{"role": "developer", "content": "RULES"}, *HISTORY]
    compacted = await client.responses.compact(model="any", input=items, instructions="ONCE")
    assert [item.type for item in compacted.output] == ["compaction"] and compacted.usage.input_tokens > 4000

    output = [item.model_dump() for item in compacted.output]
    response = await client.responses.create(model="any", input=[*output, {"role": "user", "content": "say hi"}])
    prompt = server.runner.prompts[-1]
    assert response.output_text == "hi" and prompt.index("RULES") < prompt.index(INTRODUCTION)
    assert "M00" not in prompt and "ONCE" not in prompt
    again = await client.responses.compact(model="any", previous_response_id=response.id, input="say open")
    assert (await client.responses.create(model="any", input=[again.output[0].model_dump()])).output_text == "open"


async def test_bad_requests_name_their_field(start_server):
    server = await start_server(system_prompt="Fixed.")
    for body, field in (({"input": "hi"}, "model"), ({"model": "any"}, "input")):
        response = await server.http.post("/v1/responses/compact", json=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    with_system = "warmchat.1.eyJtZXNzYWdlcyI6IFt7InJvbGUiOiAic3lzdGVtIiwgImNvbnRlbnQiOiAieCJ9XX0="
    for content in ("gAAAAAB", "warmchat.1.!", "warmchat.1.W10=", with_system):
        with pytest.raises(openai.BadRequestError, match=r"input\[0\].encrypted_content"):
            await sdk(server).responses.create(
                model="any", input=[{"type": "compaction", "encrypted_content": content}]
            )

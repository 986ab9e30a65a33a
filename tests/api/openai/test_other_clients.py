"""OpenAI's JavaScript SDK, and an agent framework."""

import json
import shutil
import subprocess

import pytest

from tests.support.needs import missing
from tests.support.node import node
from tests.support.parrot import Parrot
from tests.support.sdk import CALL, FUNCTION, sdk

PACKAGES = ["openai@7.79.0", "ws@8"]
PROGRAM = """
import OpenAI from "openai";
import { ResponsesWS } from "openai/resources/responses/ws";

const client = new OpenAI({ baseURL, apiKey: "unused" });
const said = { models: (await client.models.list()).data.length };
const messages = [{ role: "user", content: "say é🦩" }];
const chat = client.chat.completions.stream({ model: "any", messages, stream_options: { include_usage: true } });
said.chat = [await chat.finalContent(), (await chat.totalUsage()).completion_tokens];

const run = client.chat.completions.runTools({
  model: "any",
  stream: true,
  messages: [{ role: "user", content: `say ${call}` }],
  tools: [{ type: "function", function: { ...tool, parse: JSON.parse, function: ({ city }) => `snow in ${city}` } }],
});
said.tools = await run.finalContent();

const first = await client.responses.stream({ model: "any", input: "say <think>hm</think>one" }).finalResponse();
said.response = [first.output.map((item) => item.type), (await client.responses.retrieve(first.id)).output_text];
const socket = new ResponsesWS(client);
socket.send({ type: "response.create", model: "any", input: "say two", previous_response_id: first.id });
said.socket = (await socket.emitted("response.completed")).response.output[0].content[0].text;
socket.close();
said.error = await client.responses.create({ input: "a", previous_response_id: "b" }).catch((e) => [e.status, e.code]);
console.log(JSON.stringify(said));
"""


class Assistant(Parrot):
    """It answers a tool's result by saying it."""

    def reply_to(self, request):
        return (
            request.removeprefix("Result: ").partition("\n")[0]
            if request.startswith("Result: ")
            else super().reply_to(request)
        )


async def test_the_javascript_sdk_and_its_helpers_work(start_server, tmp_path):
    if not shutil.which("npm"):
        missing("Node is not installed")
    (tmp_path / "package.json").write_text("{}")
    subprocess.run(["npm", "install", "--prefer-offline", "--no-audit", *PACKAGES], cwd=tmp_path, check=True)
    server = await start_server(Assistant())
    given = json.dumps({"baseURL": f"http://127.0.0.1:{server.port}/v1", "call": CALL, "tool": FUNCTION})
    assert json.loads(await node(tmp_path, f"const {{ baseURL, call, tool }} = {given};{PROGRAM}")) == {
        "models": 1,
        "chat": ["é🦩", 7],
        "tools": "snow in Oslo",
        "response": [["reasoning", "message"], "one"],
        "socket": "two",
        "error": [400, "previous_response_not_found"],
    }


@pytest.mark.parametrize("api", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel", "OpenAIResponsesWSModel"])
async def test_the_agents_sdk_runs_a_tool_loop(start_server, api, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    import agents  # it takes seconds

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"snow in {city}"

    model = getattr(agents, api)("any", sdk(await start_server(Assistant())))
    agent = agents.Agent("Forecaster", instructions="Be brief.", tools=[weather], model=model)
    config = agents.RunConfig(tracing_disabled=True)
    whole = await agents.Runner.run(agent, f"say {CALL}", run_config=config)
    streamed = agents.Runner.run_streamed(agent, f"say {CALL}", run_config=config)
    [_ async for _ in streamed.stream_events()]
    await model.close()
    assert whole.final_output == streamed.final_output == "snow in Oslo"
    assert whole.raw_responses[1].usage.input_tokens_details.cached_tokens > whole.raw_responses[0].usage.input_tokens

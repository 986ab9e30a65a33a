"""How much of a coding agent's prompts is reused: `python -m tests.measure.agents TEMPLATE codex|opencode|claude...`.

Each agent must be on the PATH. It runs with its telemetry and updates off, against a scripted model on loopback that
reads three files through the agent's shell tool. TEMPLATE is a chat template in the Qwen3-Coder format.
"""

import asyncio
import itertools
import json
import logging
import os
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from tests.support.scripted import ScriptedRunner
from tests.support.servers import running_server
from warmchat.prompt.template.render import Template
from warmchat.serving.load.assembly import assemble
from warmchat.settings import DEFAULT_MODEL, Settings

TASK, FILES, CONTEXT = "Read my three notes.", 3, 131072
SHELL_TOOLS = {"exec_command": "cmd", "shell_command": "command", "bash": "command", "Bash": "command"}
HEADER = "<|im_start|>assistant\n"


class Reader(ScriptedRunner):
    step_tokens = 4096

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        super().__init__(self._next_token, len(self.tokenizer))
        self._prompt, self._reply = [None], []

    def _next_token(self, tokens):
        generated = len(tokens) - len(self._prompt)
        if tokens != self._prompt + self._reply[: max(0, generated)]:
            self._prompt, generated = tokens, 0
            self._reply = self.tokenizer.encode(self._reply_to(self.tokenizer.decode(tokens)) + "<|im_end|>")
        return self._reply[min(generated, len(self._reply) - 1)]

    def _reply_to(self, prompt):
        thought = "I will look.\n</think>\n\n" if prompt.rstrip().endswith("<think>") else ""
        tool = next((name for name in SHELL_TOOLS if f'"name": "{name}"' in prompt), None)
        read = sum(f"This is note {number}." in prompt for number in range(FILES))
        if not tool or read == FILES or prompt.count(HEADER) > 2 * FILES:
            return f"{thought}I have read {read} notes."
        arguments = {SHELL_TOOLS[tool]: f"cat note{read}.txt"} | ({"description": "Read"} if tool == "bash" else {})
        elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"{thought}<tool_call>\n<function={tool}>\n{elements}</function>\n</tool_call>"

    def load(self, settings, progress, share=None):
        template = Template(self.tokenizer, settings.chat_template)
        return assemble(settings, self.tokenizer, template, self, CONTEXT, "reader", {"do_sample": False})


def codex(url):
    provider = f'model_providers.warmchat={{name="warmchat", base_url="{url}/v1", wire_api="responses"}}'
    settings = [provider, "model_provider=warmchat", "analytics.enabled=false", "check_for_update_on_startup=false"]
    flags = ["--skip-git-repo-check", "--sandbox", "read-only", "--model", "warmchat"]
    return ["codex", "exec", *flags, *(f"--config={each}" for each in settings), TASK], {}


def opencode(url):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"model": {}}}
    config = {"provider": {"warmchat": provider}, "model": "warmchat/model", "autoupdate": False, "share": "disabled"}
    off = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}
    return ["opencode", "run", "--title", "Notes", TASK], variables


def claude(url):
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "unused", "DISABLE_AUTOUPDATER": "1"}
    variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
    return ["claude", "--print", TASK, "--model", "warmchat", "--allowedTools", "Bash(cat:*)"], variables


class Requests(logging.Handler):
    def __init__(self):
        super().__init__()
        self.ended = []

    def emit(self, record):
        if hasattr(record, "prompt_tokens"):
            self.ended.append(record)
        else:
            print(" ", record.getMessage(), getattr(record, "field", ""), getattr(record, "route", ""))


async def measure(template, agent, home):
    work, requests, log = home / "work", Requests(), logging.getLogger("warmchat")
    work.mkdir()
    for number in range(FILES):
        (work / f"note{number}.txt").write_text(f"This is note {number}.\n")
    log.handlers, log.level = [requests], logging.INFO
    settings = Settings(port=0, data_dir=home / "data", disk_cache=0, kv_memory="512MB", chat_template=template)
    async with running_server(settings, Reader()) as server:
        command, variables = agent(f"http://127.0.0.1:{server.port}")
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PWD": str(work), **variables}
        pipes = {
            "stdin": asyncio.subprocess.DEVNULL,
            "stdout": asyncio.subprocess.PIPE,
            "stderr": asyncio.subprocess.STDOUT,
        }
        process = await asyncio.create_subprocess_exec("timeout", "120", *command, cwd=work, env=environment, **pipes)
        output = (await process.communicate())[0].decode()
    assert f"I have read {FILES} notes" in output, output[-3000:]
    shares = [later.cached_tokens / earlier.prompt_tokens for earlier, later in itertools.pairwise(requests.ended)]
    sizes = ", ".join(f"{each.cached_tokens:,} of {each.prompt_tokens:,}" for each in requests.ended)
    print(f"{command[0]}: at least {min(1, *shares):.1%} of the last prompt was reused ({sizes} tokens cached)")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(
                measure(sys.argv[1], {"codex": codex, "opencode": opencode, "claude": claude}[name], Path(folder))
            )

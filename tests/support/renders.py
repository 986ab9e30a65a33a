"""Seeded conversations, rendered by the server and by transformers' own `apply_chat_template`."""

import random
from datetime import date
from unittest.mock import patch

from tests.support.replies import TOOLS, calling, results_of
from tests.support.tokenizers import bytes_only, for_transformers
from warmchat.prompt.template.jinja import JinjaTemplate
from warmchat.prompt.template.render import Template
from warmchat.prompt.tokenizer import PromptTokenizer
from warmchat.protocol.errors import Refusal
from warmchat.protocol.options import Options

PIECES = ["Hello", " ", "\n", "é", "{0}", "/no_think", "<think>a</think>", "<tool_response>", "<|im_end|>", '"']
CALLS = [("forecast", {"city": "<s>", "days": None, "items": [{"keys": 1.5}]}), ("clock", {})]


def random_chat(rng):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randint(0, 4)))

    def reasoning():
        return {"reasoning": text()} if rng.random() < 0.4 else {}

    chat = [{"role": "system", "content": text()}] * rng.randint(0, 1)
    for number in range(rng.randint(1, 4)):
        content = [{"type": "text", "text": text()}] * 2 if rng.random() < 0.2 else text()
        chat.append({"role": "user", "content": content} | ({"name": "Ann"} if rng.random() < 0.1 else {}))
        for step in range(rng.choice([0, 0, 1, 2])):
            reply = calling(CALLS[: rng.randint(1, 2)], f"call{number}{step}", content=text(), **reasoning())
            chat += [reply, *results_of(reply)]
        chat += [{"role": "system", "content": text()}] * (rng.random() < 0.1)
        chat.append({"role": "assistant", "content": text(), **reasoning()})
    return chat[:-1]


def first_difference(source, chats):
    """A conversation for which the two give other prompts or refusals, with both results. None if there is none."""
    backend, rng = bytes_only(), random.Random(source)
    tokenizer = for_transformers(backend, source)
    escape = PromptTokenizer(backend, source, None).escape

    class TransformersTemplate:
        def __init__(self, source):
            self._source = source

        def render(self, messages, variables):
            return tokenizer.apply_chat_template(messages, chat_template=self._source, tokenize=False, **variables)

    cases = [(random_chat(rng), rng.choice([None, TOOLS]), rng.choice([True, False])) for _ in range(chats)]

    def results(renderer):
        with patch("warmchat.prompt.template.render.JinjaTemplate", renderer):
            template = Template(tokenizer, None)
            for chat, tools, thinks in cases:
                options = Options.parse({"tools": tools, "template_args": template.thinking.for_switch(thinks)})
                try:
                    yield template.render(chat, "", date(2020, 2, 29), escape, options)
                except Refusal as refusal:
                    yield str(refusal)

    both = zip(cases, list(results(JinjaTemplate)), list(results(TransformersTemplate)), strict=True)
    return next(((case, ours, theirs) for case, ours, theirs in both if ours != theirs), None)

"""A chat template on a tokenizer of bytes, with the replies that it writes itself as the oracle for parsing."""

import json
from contextlib import suppress
from datetime import date

import numpy as np

from tests.support.tokenizers import bytes_only, for_transformers
from warmchat.constraints.grammar import GrammarCompiler
from warmchat.output.parsers.reply import ReplyParser
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.template.render import Template
from warmchat.protocol.messages import joined_pieces
from warmchat.protocol.options import Options
from warmchat.sampling.sampler import NoChoice

STOP = {"type": "object", "properties": {"at": {"type": "string"}, "hours": {"type": "number"}}}
FORECAST = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "How long"},
        "exact": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
    },
    "required": ["city"],
    "$defs": {"stop": STOP},
}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "description": "The weather", "parameters": FORECAST}},
    {"type": "function", "function": {"name": "clock"}},
]
END = 3
QUESTION = {"role": "user", "content": "Will it rain?"}
REASONING, ANSWER = "Let me look it up.", "It will."


def parsed(parser, pieces, is_complete=True):
    """The content, the reasoning and the calls. Each call must also have come as pieces that join up to it."""
    deltas = [*map(parser.push, pieces), parser.finish(is_complete=is_complete)]
    streamed = {each.pop("id"): each for each in joined_pieces(piece for delta in deltas for piece in delta.calls)}
    assert [streamed.pop(call["id"]) for call in parser.calls] == [call["function"] for call in parser.calls]
    assert not any(map(is_json, (dropped["arguments"] for dropped in streamed.values())))
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in parser.calls]
    return "".join(delta.text for delta in deltas), "".join(delta.reasoning for delta in deltas), calls


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def calling(calls, prefix="call", **fields):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    listed = [{"id": f"{prefix}_{index}", "type": "function", "function": each} for index, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


def results_of(reply):
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Got {call['id']}"} for call in reply["tool_calls"]
    ]


class TemplateKit:
    def __init__(self, source):
        self.tokenizer = bytes_only()
        self.template = Template(for_transformers(self.tokenizer, source), None)
        self.options = Options.parse({"tools": TOOLS, "template_args": self.template.thinking.for_switch(True)})

    def prompt(self, messages, opening="", **options):
        chosen = Options.parse(options).over(self.options)
        return self.template.render(messages, opening, date.today(), lambda value, **_: value, chosen)

    def parser(self, start="undecided"):
        return ReplyParser(self.template.format, self.options.tools, "leniently", start)

    def compiler(self):
        return GrammarCompiler(Vocabulary(self.tokenizer), self.tokenizer.get_vocab_size(), [END])

    def allows(self, grammar, text):
        try:
            mask = self.compiler().compile(grammar).allowed(self.tokenizer.encode(text).ids)
        except NoChoice:
            return False
        return bool(mask[0] & 1 << END)


def wander(kit, lark, rng):
    """A random text of the grammar. Free text is short, and is then followed by any markup that could close it."""
    grammar, tokens, spellings = kit.compiler().compile(lark), [], Vocabulary(kit.tokenizer).spellings
    text = "\0".join(kit.template.format.text.replace("$key", key) for key in FORECAST["properties"])
    markup = sorted({part.strip().encode() for part in text.split("\0") if part})
    closers = [*markup, *(b"\n" + part for part in markup), b'"']
    while len(tokens) < 5000:
        allowed = np.flatnonzero(np.unpackbits(grammar.allowed(tokens), bitorder="little")).tolist()
        if END in allowed and (len(allowed) == 1 or rng.random() < 0.5):
            return kit.tokenizer.decode(tokens)
        printable = [token for token in allowed if token != END and spellings[token].isascii()]
        if tokens and spellings[tokens[-1]].isdigit():  # an exponent may make a number too large for a float
            printable = [token for token in printable if spellings[token] not in (b"e", b"E")]
        if len(printable) < 50:
            tokens.append(rng.choice(printable or allowed))
        else:
            tokens += kit.tokenizer.encode(rng.choice(["a", "7", " é", *map(bytes.decode, closers)])).ids
            with suppress(NoChoice):
                grammar.allowed(tokens)
                continue
            tokens = grammar._consumed[:]
    raise AssertionError(f"the grammar never ended: {kit.tokenizer.decode(tokens)[:500]!r}")

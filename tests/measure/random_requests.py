"""Seeded requests for every route: valid ones, ones at the edge of a limit, and mangled ones."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "pattern": "^[a-z]+$"}}, "required": ["city"]}
FUNCTION = {"name": "look", "description": "Looks.", "parameters": SCHEMA}
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": '{"city": "oslo"}'}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "Rain"},
]
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "seed": 1, "stop": ["x"], "logit_bias": {"70": 1}, "max_tokens": 3}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "auto", "parallel_tool_calls": True}
BLOCKS = [
    {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {"city": "oslo"}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Rain"}]},
]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "Rain"},
]
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": BLOCKS,
    "tools": [{"name": "look", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "disabled"},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
ROUTES = {
    "socket": {"messages": CHAT, "parent": "root", "options": SAMPLING | TOOLS | {"word_bias": {"a": 1}}},
    "/v1/chat/completions": {"model": "m", "messages": CHAT, "n": 2, "stream": False, **SAMPLING, **TOOLS},
    "/v1/completions": {"prompt": ["Hello"], "echo": True, "logprobs": 1, "response_format": FORMAT, **SAMPLING},
    "/v1/responses": {
        "input": ITEMS,
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "look"},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
        "max_output_tokens": 16,
        "store": False,
    },
    "/v1/messages": ANTHROPIC | {"model": "m", "max_tokens": 3, "stop_sequences": ["x"]},
    "/v1/messages/count_tokens": ANTHROPIC,
    "/v1/tokenize": {"messages": CHAT, **TOOLS},
}
ODD_VALUES = [None, True, 0, -1, 2**63, 1e308, 0.5, "", " ", "\0", "\ud800", "{{ 1 }}", "auto", [], [[]], [None], {}]
ODD_VALUES += [{"type": None}, {"type": []}, {"$ref": "#"}, "<|im_end|>", "data:,", [1, 2], ["a", 1]]


def _changed(draw, value, change):
    """A copy in which `change` has been applied to one value, at any depth."""
    if not (value and isinstance(value, dict | list)) or draw.random() < 0.2:
        return change(value)
    copy, place = value.copy(), draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[place] = _changed(draw, value[place], change)
    return copy


def _one_change(draw, body, change):
    name = draw.choice(list(body))
    return body | {name: _changed(draw, body[name], change)}


def edge_request(draw, route):
    def enlarged(value):
        if isinstance(value, str):
            return (value or "é") * (draw.choice([256, 30_000, 7_000_000]) // len((value or "é").encode()))
        if isinstance(value, list):
            return value * (draw.choice([16, 256, 190_000]) // max(1, repr(value).count(",") + 2 * len(value)))
        if isinstance(value, dict):
            return value | {str(number): 1 for number in range(draw.choice([1024, 4096, 190_000]))}
        return draw.choice([16, 20, 128, 8000])

    return _one_change(draw, ROUTES[route], enlarged)


def mangled_request(draw, route):
    body = ROUTES[route]
    for _ in range(draw.randint(1, 3)):
        body = _one_change(draw, body, lambda _: draw.choice(ODD_VALUES))
    return body

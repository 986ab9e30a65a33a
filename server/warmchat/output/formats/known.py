"""The formats that the server knows. `prompt/template/format_detection.py` finds which one a chat template writes."""

# ruff: noqa: RUF001 (DeepSeek writes its tags with full-width bars)

from dataclasses import replace

from warmchat.output.formats.markup import CallMarkup, ReplyFormat, Tags

NAMED = '{"name": "$name", "arguments": '
MISTRAL_REASONING = ("[THINK]", "[/THINK]")


def _json_list(before: str, after: str, head: str = NAMED, tail: str = "}") -> CallMarkup:
    return CallMarkup(head, "object", tail, before, ", ", after)


TAGGED_JSON = CallMarkup(f"<tool_call>\n{NAMED}", "object", "}\n</tool_call>", between="\n")
TAGGED_FUNCTION = CallMarkup(
    "<tool_call>\n<function=$name>\n",
    Tags("<parameter=$key>", "</parameter>\n", padding="\n"),
    "</function>\n</tool_call>",
    between="\n",
)
BARE_JSON = CallMarkup('{"name": "$name", "parameters": ', "object", "}", is_single=True)
BARE_LIST = _json_list("[", "]")

HERMES = ReplyFormat(
    "Hermes",
    TAGGED_JSON,
    other_calls=(TAGGED_FUNCTION, _json_list("<tool_call>\n[", "]\n</tool_call>"), BARE_JSON, BARE_LIST),
)
QWEN_CODER = ReplyFormat("Qwen3-Coder", TAGGED_FUNCTION, other_calls=(TAGGED_JSON,))
SEED = ReplyFormat(
    "Seed",
    CallMarkup(
        "<seed:tool_call>\n<function=$name>\n",
        Tags("<parameter=$key>", "</parameter>\n"),
        "</function>\n</seed:tool_call>",
        between="\n",
    ),
    ("<seed:think>", "</seed:think>"),
)
LLAMA = ReplyFormat("Llama 3", BARE_JSON, end_tokens=("<|eom_id|>",), other_calls=(TAGGED_JSON,))

MISTRAL = ReplyFormat("Mistral", CallMarkup("[TOOL_CALLS]$name[ARGS]", "json"), MISTRAL_REASONING)
MISTRAL_WITH_IDS = ReplyFormat(
    "Mistral with ids",
    CallMarkup("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]", "json"),
    MISTRAL_REASONING,
    other_calls=(MISTRAL.calls,),
)
MISTRAL_LIST = ReplyFormat(
    "Mistral Nemo",
    replace(_json_list("[TOOL_CALLS][", "]"), head_pattern=r"\[TOOL_CALLS\]\s*\[\s*(?=\{)"),
    MISTRAL_REASONING,
    other_calls=(BARE_LIST,),
)

HARMONY = ReplyFormat(
    "Harmony",
    CallMarkup(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
        "json",
        is_single=True,
        head_pattern=(
            r"(?:<\|channel\|>\w+ )?to=functions\.(?P<name>[\w.:-]+)"
            r"(?:(?: |<\|channel\|>|<\|constrain\|>)\w*+)*<\|message\|>"
        ),
        own_trigger=" to=functions.",
    ),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    after_reasoning="<|start|>assistant",
    content=("<|channel|>final<|message|>", ""),
    silent=("<|end|>", "<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>$type<|message|>"),
    end_tokens=("<|call|>", "<|return|>"),
)
GEMMA_4 = ReplyFormat(
    "Gemma 4",
    CallMarkup("<|tool_call>call:$name{", "gemma", "}<tool_call|>"),
    ("<|channel>thought\n", "<channel|>"),
    end_tokens=("<|tool_response>", "<turn|>"),
)
GLM = ReplyFormat(
    "GLM",
    CallMarkup(
        "<tool_call>$name\n",
        Tags("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n"),
        "</tool_call>",
        between="\n",
    ),
    end_tokens=("<|observation|>", "<|user|>"),
)
LFM2 = ReplyFormat(
    "LFM2",
    CallMarkup("$name(", "python", ")", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    hint="List of tools: ",
)

DEEPSEEK_V3_1 = ReplyFormat(
    "DeepSeek V3.1",
    CallMarkup(
        "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
        "json",
        "<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ),
)
DEEPSEEK_R1 = ReplyFormat(
    "DeepSeek R1",
    replace(
        DEEPSEEK_V3_1.calls,
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
)


def _dsml(name: str, element: str) -> ReplyFormat:
    arguments = Tags('<｜DSML｜parameter name="$key" string="$type">', "</｜DSML｜parameter>\n")
    head, tail = '<｜DSML｜invoke name="$name">\n', "</｜DSML｜invoke>\n"
    return ReplyFormat(name, CallMarkup(head, arguments, tail, f"<｜DSML｜{element}>\n", after=f"</｜DSML｜{element}>"))


KIMI_K2 = ReplyFormat(
    "Kimi K2",
    CallMarkup(
        "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
        "json",
        "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
)
KIMI_K3 = ReplyFormat(
    "Kimi K3",
    CallMarkup(
        '<|open|>call tool="$name" index="$index"<|sep|>',
        Tags('<|open|>argument key="$key" type="$type"<|sep|>', "<|close|>argument<|sep|>"),
        "<|close|>call<|sep|>",
        before="<|open|>tools<|sep|>",
        after="<|close|>tools<|sep|>",
    ),
    ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    content=("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
    silent=("<|close|>message<|sep|>",),
)

MINIMAX_M1 = ReplyFormat("MiniMax M1", CallMarkup(NAMED, "object", "}\n", "<tool_calls>\n", after="</tool_calls>"))
MINIMAX_M2 = ReplyFormat(
    "MiniMax M2",
    CallMarkup(
        '<invoke name="$name">\n',
        Tags('<parameter name="$key">', "</parameter>\n"),
        "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
)
M3 = "]<]minimax[>["  # before each of its tags
MINIMAX_M3 = ReplyFormat(
    "MiniMax M3",
    CallMarkup(
        f'{M3}<invoke name="$name">',
        Tags(f"{M3}<$key>", f"{M3}</$key>", is_nested=True),
        f"{M3}</invoke>\n",
        before=f"{M3}<tool_call>\n",
        after=f"{M3}</tool_call>",
    ),
    ("<mm:think>", "</mm:think>"),
)

COMMAND = ReplyFormat(
    "Command",
    CallMarkup(
        '\n    {"tool_call_id": "$index", "tool_name": "$name", "parameters": ',
        "object",
        "}",
        "<|START_ACTION|>[",
        ",",
        "\n]<|END_ACTION|>",
    ),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    silent=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
)
HUNYUAN = ReplyFormat(
    "Hunyuan",
    CallMarkup(
        "<tool_call:opensource>$name<tool_sep:opensource>\n",
        Tags("<arg_key:opensource>$key</arg_key:opensource>\n<arg_value:opensource>", "</arg_value:opensource>\n"),
        "</tool_call:opensource>\n",
        before="<tool_calls:opensource>\n",
        after="</tool_calls:opensource>",
    ),
    ("<think:opensource>", "</think:opensource>"),
)
K2_HORIZON = ReplyFormat(
    "K2 Horizon",
    CallMarkup(
        "<ifm|tool_call>$name\n",
        Tags("<ifm|arg_key>$key</ifm|arg_key>\n<ifm|arg_value>", "</ifm|arg_value>\n"),
        "</ifm|tool_call>\n",
        before="<ifm|tool_calls>\n",
        after="</ifm|tool_calls>",
    ),
    ("<ifm|think>", "</ifm|think>"),
)
SOLAR = ReplyFormat(
    "Solar",
    CallMarkup(
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",
        "json",
        "<|tool_call:end|>",
        before="<|tool_calls|>",
        after="<|calls|>",
    ),
    ("<|think|>", "<|end|>"),
    after_reasoning="<|begin|>assistant",
    content=("<|content|>", ""),
    silent=("<|end|>",),
)
MUSE = ReplyFormat(
    "Muse",
    CallMarkup(
        ' to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n',
        Tags('<atem:parameter name="$key">', "</atem:parameter>\n"),
        "</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
        own_trigger="<atem:function_calls>",
    ),
    (" to=self<|message|>", "<|eom|>"),
    after_reasoning="<|start|>assistant",
    content=(" to=user<|message|>", ""),
    silent=("<|eom|>", " to=commentary<|message|>"),
)
INKLING = ReplyFormat(
    "Inkling",
    CallMarkup(
        '$name<|content_invoke_tool_json|>{"name":"$name","args":',
        "object",
        "}<|end_message|>",
        between="<|message_model|>",
        head_pattern=r"[\w.:-]*<\|content_invoke_tool_json\|>(?=\{)",
        own_trigger="<|content_invoke_tool_json|>",
    ),
    ("<|content_thinking|>", "<|end_message|>"),
    after_reasoning="<|message_model|>",
    content=("<|content_text|>", "<|end_message|>"),
)

FUNCTIONARY_3_2 = ReplyFormat(
    "Functionary 3.2",
    CallMarkup(">>>$name\n", "json", head_pattern=r">>>(?P<name>[\w.:-]+)\n(?=\{)"),
    content=(">>>all\n", ""),
    prompted=">>>",
)
GIGACHAT_3_0 = ReplyFormat(
    "GigaChat 3.0",
    CallMarkup(
        f"<|message_sep|>\n\nfunction call<|role_sep|>\n{NAMED}",
        "object",
        "}",
        is_single=True,
        head_pattern=r"function call<\|role_sep\|>\s*(?=\{)",
        own_trigger="function call<|role_sep|>",
    ),
    silent=("<|message_sep|>",),
)

KNOWN_FORMATS = (
    *(HERMES, QWEN_CODER, SEED, LLAMA, MISTRAL, MISTRAL_WITH_IDS, MISTRAL_LIST, HARMONY, GEMMA_4, GLM, LFM2),
    *(DEEPSEEK_R1, DEEPSEEK_V3_1, _dsml("DeepSeek V3.2", "function_calls"), _dsml("DeepSeek V4", "tool_calls")),
    *(KIMI_K2, KIMI_K3, MINIMAX_M1, MINIMAX_M2, MINIMAX_M3, COMMAND, HUNYUAN, K2_HORIZON, SOLAR, MUSE, INKLING),
    *(FUNCTIONARY_3_2, GIGACHAT_3_0),
    ReplyFormat("FireFunction", replace(_json_list(" functools[", "]"), own_trigger="functools[")),
    ReplyFormat("Granite 3", _json_list("<|tool_call|>[", "]"), other_calls=(TAGGED_JSON, BARE_LIST)),
    ReplyFormat("Nemotron Nano 2", _json_list("<TOOLCALL>[", "]</TOOLCALL>")),
    ReplyFormat("Apertus", CallMarkup('{"$name": ', "json", "}", "<|tools_prefix|>[", ", ", "]<|tools_suffix|>")),
    ReplyFormat(
        "Apriel",
        _json_list("<tool_calls>[", "]</tool_calls>"),
        ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        silent=("[END FINAL RESPONSE]",),
    ),
    ReplyFormat("Functionary", CallMarkup("<function=$name>", "json", "</function>"), end_tokens=("<|eom_id|>",)),
    ReplyFormat("GigaChat", CallMarkup(f"<|function_call|>{NAMED}", "object", "}", is_single=True)),
    ReplyFormat(
        "MiniCPM",
        CallMarkup('<function name="$name">', Tags('<param name="$key">', "</param>"), "</function>", between="\n"),
    ),
)

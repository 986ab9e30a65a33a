"""Small chat templates, one in the markup of each main family, with the habits that trouble a server."""

# ruff: noqa: RUF001

STRING = "{{ v if v is string else v | tojson }}"
JSON = "{{ f.arguments | tojson }}"
GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, each in v | dictsort %}{{ k }}:{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for each in v %}{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
ONLY_FIRST_SYSTEM = (
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}"
)
LOSES_SYSTEM = "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"
NO_USER_AFTER_TOOL = (
    "{% if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' %}{{ raise_exception('no') }}"
    "{% endif %}"
    "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('an id has 9 letters') }}{% endif %}"
)


def each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


def template(call, *, before="", between="", after="", think=("<think>", "</think>"), **habits):
    """`call` writes the function `f`. Its newlines are the template's."""
    field, calls = habits.get("field", "reasoning_content"), habits.get("calls", "m.tool_calls")
    source = (
        habits.get("macros", "")
        + "{% for t in tools or () %}{{ t.function.name + ': ' + t.function.description + '; ' }}{% endfor %}"
        + "{% for m in messages %}"
        + habits.get("check", "")
        + "<|im_start|>{{ m.role }}\n"
        + f"{{% if m.{field} %}}{think[0]}{{{{ m.{field} }}}}{think[1]}{{% endif %}}"
        + f"{habits.get('content', '{{ m.content }}')}{{% if m.tool_calls %}}{before}"
        + f"{{% for c in {calls} %}}{{% set f = c.function %}}{call}{{% if not loop.last %}}{between}{{% endif %}}"
        + f"{{% endfor %}}{after}{{% endif %}}<|im_end|>\n{{% endfor %}}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return source.replace("\n", '{{ "\\n" }}')


def _named(arguments_key):
    return '{{ "{" }}"name": "{{ f.name }}", "' + arguments_key + '": ' + JSON + '{{ "}" }}'


# By the name of the format.
TEMPLATES = {
    "Hermes": template(f"<tool_call>\n{_named('arguments')}\n</tool_call>", between="\n"),
    "Qwen3-Coder": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")  # which writes Python's spellings
        + "</function>\n</tool_call>",
        between="\n",
        check=ONLY_FIRST_SYSTEM,
    ),
    "Llama 3": template(_named("parameters"), calls="m.tool_calls[:1]"),
    "Mistral": template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON, think=("[THINK]", "[/THINK]"), check=NO_USER_AFTER_TOOL
    ),
    "Harmony": template(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + JSON,
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        content="{{ '<|channel|>final<|message|>' if m.role == 'assistant' and m.content }}{{ m.content }}",
        field="thinking",
        calls="m.tool_calls[:1]",
        check=LOSES_SYSTEM,
    ),
    "Gemma 4": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        think=("<|channel>thought\n", "\n<channel|>"),
        macros=GEMMA_VALUE,
    ),
    "GLM": template(
        "<tool_call>{{ f.name }}"
        + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + STRING + "</arg_value>")
        + "</tool_call>"
    ),
    "LFM2": template(
        "{{ f.name }}("
        + each_argument("{{ k }}={{ v | tojson if v is string else v }}{{ ', ' if not loop.last }}")
        + ")",
        before="<|tool_call_start|>[",
        between=", ",
        after="]<|tool_call_end|>",
    ),
    "DeepSeek V3.1": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ),
    "DeepSeek V4": template(
        '<｜DSML｜invoke name="{{ f.name }}">\n'
        + each_argument(
            '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
            + STRING
            + "</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>\n",
        before="<｜DSML｜tool_calls>\n",
        after="</｜DSML｜tool_calls>",
    ),
    "Kimi K2": template(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        + JSON
        + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "MiniMax M2": template(
        '<invoke name="{{ f.name }}">\n'
        + each_argument('<parameter name="{{ k }}">' + STRING + "</parameter>\n")
        + "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "GigaChat 3.0": template(
        "<|message_sep|>\n\nfunction call<|role_sep|>\n" + _named("arguments"), calls="m.tool_calls[:1]"
    ),
    "Nemotron Nano 2": template(_named("arguments"), before="<TOOLCALL>[", between=", ", after="]</TOOLCALL>"),
}

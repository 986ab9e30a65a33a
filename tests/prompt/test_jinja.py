import jinja2
import pytest

from tests.support.chat_templates import TEMPLATES
from tests.support.renders import first_difference
from tests.support.tokenizers import bytes_only, for_transformers
from warmchat.prompt.template.jinja import JinjaTemplate

# It drops the reasoning before the last question, and marks that question.
REWRITES_HISTORY = """
{% set found = namespace(last=0) %}
{% for m in messages %}
    {% if m.role == 'user' and not m.content.startswith('<tool') %}{% set found.last = loop.index0 %}{% endif %}
{% endfor %}
{{ bos_token }}{{ strftime_now('%d %b') }}{{ documents }}{{ tools | tojson }}
{% for m in messages %}
    {% generation %}{{ '{0.real}: {m[role]}'.format(loop.index, m=m) }}{% endgeneration %}
    {{ '*' if loop.index0 == found.last }}{{ m.get('name', '-') }}{{ m.content.split('</think>')[-1].lstrip() }}
    {% if loop.index0 > found.last %}{{ m.thinking }}{{ m | tojson }}{% endif %}
    {% for c in m.tool_calls %}{{ c.function.arguments.items() | list }}{{ c.function.arguments.days }}{% endfor %}
{% endfor %}
"""
MESSAGES = [{"role": "user", "content": "{0.__class__}", "update": 1, "_private": 2}] * 2


@pytest.mark.parametrize("source", [REWRITES_HISTORY, *TEMPLATES.values()], ids=["rewrites history", *TEMPLATES])
def test_a_prompt_is_what_transformers_renders(source):
    assert first_difference(source, chats=20) is None


@pytest.mark.parametrize(
    "expression",
    [
        "m.__class__.__mro__",
        "m.content.__class__.__name__",
        "m.clear()",
        "m.update",
        "m._private",
        "messages.pop()",
        "loop._iterable[0]",
        "m.content.format(m).upper()",
        "m.content.format_map(m)",
        "raise_exception.__globals__.keys()",
        "m.missing.further",
    ],
)
def test_the_sandbox_allows_and_refuses_what_transformers_does_each_time(expression):
    source = "{% for m in messages %}{{ m.get('role').strip() }}{{ " + expression + " }}{% endfor %}"
    tokenizer, template = for_transformers(bytes_only(), source), JinjaTemplate(source)

    def outcome(render):
        try:
            return render()
        except (jinja2.TemplateError, LookupError) as error:
            return repr(error)

    expected = outcome(lambda: tokenizer.apply_chat_template(MESSAGES, tokenize=False))
    assert [outcome(lambda: template.render(MESSAGES, {})) for _ in range(2)] == [expected] * 2

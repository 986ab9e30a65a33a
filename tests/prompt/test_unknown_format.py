"""A model is asked for calls only in a markup that the server can parse."""

from tests.support.replies import TemplateKit

UNKNOWN = (
    "{% if tools %}Write CALL name(arguments) to use {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}CALL {{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_template_with_an_unknown_markup_gives_way_to_one_that_is_parsed():
    kit = TemplateKit(UNKNOWN)
    assert kit.template.traits.takes_tools and not kit.template.own_format
    prompt = kit.prompt([{"role": "user", "content": "Hi"}])
    assert kit.template.format.calls.trigger in prompt and "CALL" not in prompt

"""A reasoning effort, for each way in which a template may take one."""

import pytest

from tests.support.replies import QUESTION, TemplateKit
from tests.support.tokenizers import CHATML

SWITCH = "{{ 'off' if enable_thinking is false else 'on' }} "
LEVELS = (
    "{% if reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh') %}"
    "{{ raise_exception('no such level') }}{% endif %}{{ reasoning_effort }}"
)


@pytest.mark.parametrize(
    ("controls", "effort", "expected"),
    [
        (SWITCH + LEVELS, "high", "on xhigh"),
        (SWITCH + LEVELS, "minimal", "on low"),
        (SWITCH + LEVELS, "medium", "on medium"),
        (SWITCH + LEVELS, "none", "off low"),
        ("{{ reasoning_effort }}", "none", "low"),
        ("{{ reasoning_effort }}", "max", "high"),
        ("{{ 'off' if reasoning_effort == 'no_think' else reasoning_effort }}", "none", "off"),
        ("{{ 'off' if reasoning_effort == 'no_think' else reasoning_effort }}", "minimal", "low"),
        (SWITCH, "minimal", "off "),
        ("{{ 'on' if thinking else 'off' }}", "high", "on"),
        ("", "high", ""),
        ("<think>", "none", "<think>\n</think>\n\n"),
    ],
)
def test_the_nearest_level_is_chosen_and_none_turns_thinking_off(controls, effort, expected):
    kit = TemplateKit(CHATML + controls)
    prompt = kit.prompt([QUESTION], template_args=kit.template.thinking.for_effort(effort))
    assert prompt.rpartition("assistant\n")[2] == expected

"""Tries each chat template in a folder with tools: `python -m tests.measure.templates FOLDER`.

The template itself writes a reply with reasoning and calls, which is parsed back at every cut. The grammar for a
required call must give calls that parse. The prompt after their results must begin with the one before, and keep all
that an agent adds to it. Every template must render seeded conversations exactly as transformers does.
"""

import random
import sys
from pathlib import Path

import jsonschema

from tests.support.renders import first_difference
from tests.support.replies import FORECAST, QUESTION, REASONING, TemplateKit, calling, parsed, results_of, wander
from warmchat.cache.types import common_prefix
from warmchat.constraints import tool_grammar
from warmchat.protocol.errors import Refusal
from warmchat.protocol.options import Options

CALLS = [
    ("forecast", {"city": "São Paulo", "days": 3, "exact": True, "stops": [{"at": "10115", "hours": 1.5}]}),
    ("clock", {}),
]
END_TEXT = "<|im_end|>"  # what the templates get as `eos_token`
SYSTEM = {"role": "system", "content": "You are an agent. " * 50}
CHATS = 100
MAX_LOST = 64  # characters at a prompt's end that the next may lack, such as an empty reasoning block


def written_reply(kit, calls):
    """From the end of the prompt to the end of the calls, as the template writes them, and the parser's first state."""
    format, reply = kit.template.format, calling(calls, reasoning=REASONING)
    prompt, history = kit.prompt([SYSTEM, QUESTION]), kit.prompt([SYSTEM, QUESTION, reply, *results_of(reply)])
    text, markup = history[: history.index("Got call_0")], format.calls
    text = "".join(text.partition("Paulo")[:2]) + text.partition("Paulo")[2].partition(END_TEXT)[0]
    ending = (markup.after or markup.tail).strip() or "}"
    opened = len(prompt) if text.startswith(prompt) else text.rindex(QUESTION["content"])
    if REASONING in text and format.opens_reasoning(before := text[: text.index(REASONING)]):
        is_open = format.opens_reasoning(prompt)
        start, state = len(before) if is_open else before.rindex(format.reasoning[0].strip()), is_open
        return text[start : text.rindex(ending) + len(ending)], "reasoning" if state else "undecided", REASONING
    beginnings = [(markup.before + markup.head).replace("$name", "forecast").split()[0][:12], markup.trigger]
    start = min(text.index(each, opened) for each in beginnings if each and each in text[opened:])
    return text[start : text.rindex(ending) + len(ending)], "undecided", ""


def parsing_problem(kit):
    calls = CALLS[: 1 if kit.template.format.calls.is_single else 2]
    reply, start, reasoning = written_reply(kit, calls)
    for pieces in (*([reply[:cut], reply[cut:]] for cut in range(len(reply))), list(reply)):
        if (found := parsed(kit.parser(start), pieces)) != ("", reasoning, calls):
            return f"{pieces!r} is parsed as {found}"
    return None


def grammar_problem(kit):
    options = Options(tool_choice="required").over(kit.options)
    grammar = tool_grammar.structured_reply(
        kit.template.format, options, thinking=False, may_think=False, parallel=True
    )
    for seed in range(3):
        reply = wander(kit, grammar, random.Random(seed))
        text, _, calls = parsed(kit.parser(), reply)
        schemas = {"forecast": FORECAST, "clock": {"maxProperties": 0}}
        if (
            text
            or not calls
            or not all(jsonschema.Draft202012Validator(schemas[n]).is_valid(each) for n, each in calls)
        ):
            return f"its grammar allows {reply!r}, which is parsed as {text!r} and {calls}"
    return None


def history_problem(kit):
    reply, cut_off = calling(CALLS, reasoning=REASONING), calling(CALLS[:1], "cut")
    cut_off["tool_calls"][0]["function"]["arguments"] = '{"city": "Os'
    note, interruption = {"role": "system", "content": "Mind the budget."}, {"role": "user", "content": "Stop that."}
    unreasoned = [SYSTEM, QUESTION, calling(CALLS), *results_of(reply)]  # a template may drop old reasoning
    noted = [*unreasoned, cut_off, *results_of(cut_off), note]
    for earlier, later in (([SYSTEM, QUESTION], [SYSTEM, QUESTION, reply, *results_of(reply)]), (unreasoned, noted)):
        before, after = kit.prompt(earlier), kit.prompt(later)
        if (lost := len(before) - common_prefix(before, after)) > MAX_LOST:
            return f"the next prompt changes the last {lost} characters"
    last = kit.prompt([*noted, interruption])
    missing = [text for text in ("Paulo", "Got call_1", note["content"], interruption["content"]) if text not in last]
    return f"its prompt lacks {missing}" if missing else None


def problem_with(kit):
    """The first thing that fails, or None."""
    if not kit.template.own_format:
        return "its format is unknown"
    try:
        return history_problem(kit) or parsing_problem(kit) or grammar_problem(kit)
    except Refusal as refusal:
        return str(refusal)


def main(folder):
    results, paths, same = {}, sorted(Path(folder).glob("*.jinja")), 0
    for path in paths:
        if difference := first_difference(path.read_text(), CHATS):
            print(f"{path.stem:<50}DIFFERS from transformers: {difference}")
        same += difference is None
        kit = TemplateKit(path.read_text())
        if "tool_calls" in kit.template.text or kit.template.own_format:
            problem = results[path.stem] = problem_with(kit)
            print(f"{path.stem:<50}{f'FAILS: {problem}'[-600:] if problem else kit.template.format.name}", flush=True)
    print(f"{same} of the {len(paths)} templates render {CHATS} seeded conversations as transformers does")
    passed = sum(problem is None for problem in results.values())
    print(f"{passed} of the {len(results)} templates that have tool calls pass: {passed / len(results):.0%}")


if __name__ == "__main__":
    main(sys.argv[1])

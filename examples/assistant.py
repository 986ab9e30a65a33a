"""An assistant that answers with the help of tools, which run here and not on the server.

Start `warmchat serve`, then:

    python examples/assistant.py "What is 1234 times 5678?" "What day of the week is 2031-03-15?"
"""

import argparse
import asyncio
import json
import operator
import os
import sys
from collections.abc import Callable, Iterator
from datetime import date
from typing import Any

from warmchat.client import Chat, ChatError, Reply, connect, tool_result

OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
MAX_ROUNDS = 4  # rounds of tool calls for one question, after which the model must answer
OPTIONS = {"temperature": 0, "max_tokens": 300}


def calculate(operation: str, a: float, b: float) -> object:
    """Add, subtract, multiply or divide two numbers."""
    return OPERATIONS[operation](a, b)


def day_of_week(day: str) -> object:
    """Find the day of the week of a date."""
    return date.fromisoformat(day).strftime("%A")


def count_letter(word: str, letter: str) -> object:
    """Count how many times a letter is in a word."""
    return word.lower().count(letter.lower())


def described(function: Callable[..., object], **properties: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    definition = {"name": function.__name__, "description": function.__doc__, "parameters": schema}
    return {"type": "function", "function": definition}


FUNCTIONS = {function.__name__: function for function in (calculate, day_of_week, count_letter)}
TOOLS = [
    described(calculate, operation={"enum": list(OPERATIONS)}, a={"type": "number"}, b={"type": "number"}),
    described(day_of_week, day={"type": "string", "format": "date"}),
    described(count_letter, word={"type": "string"}, letter={"type": "string", "minLength": 1, "maxLength": 1}),
]

# Few-shot examples help a small model more than instructions do. They stay cached, so they are prefilled only once.
EXAMPLES: list[tuple[str, Callable[..., object], dict[str, Any], str]] = [
    ("What is 12 times 31?", calculate, {"operation": "multiply", "a": 12, "b": 31}, "12 times 31 is {}."),
    ("Which day was 3 May 1987?", day_of_week, {"day": "1987-05-03"}, "3 May 1987 was a {}."),
    ("How many n's are in banana?", count_letter, {"word": "banana", "letter": "n"}, "There are {} n's in banana."),
    ("Take 8 away from 50.", calculate, {"operation": "subtract", "a": 50, "b": 8}, "50 minus 8 is {}."),
]


def worked_examples() -> Iterator[dict[str, Any]]:
    for number, (question, function, arguments, answer) in enumerate(EXAMPLES):
        call = {"id": f"example{number}", "function": {"name": function.__name__, "arguments": json.dumps(arguments)}}
        yield {"role": "user", "content": question}
        yield {"role": "assistant", "tool_calls": [call]}
        yield tool_result(call, result := function(**arguments))
        yield {"role": "assistant", "content": answer.format(result)}


def run(name: str, arguments: str) -> object:
    """The model can write a wrong call, so an error is returned to it as the tool's result."""
    try:
        return FUNCTIONS[name](**json.loads(arguments))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        return f"error: {error!r}"


def inert(text: str) -> str:
    """Escape control characters, as the model may write anything and a terminal would act on them."""
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)


async def show(reply: Reply) -> None:
    async for text in reply:
        print(inert(text), end="", flush=True)
    if reply.text:
        print()
    if error := (await reply.result()).get("error"):
        sys.exit(f"the reply failed: {error}")


async def answer(chat: Chat, question: str, must_call: bool) -> None:
    choices = ["required" if must_call else "auto", *["auto"] * (MAX_ROUNDS - 1), "none"]
    messages = [{"role": "user", "content": question}]
    for choice in choices:
        reply = await chat.send(messages=messages, options={**OPTIONS, "tool_choice": choice})
        await show(reply)
        if not reply.tool_calls:
            return
        messages = []
        for call in reply.tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            messages.append(tool_result(call, run(name, arguments)))
            print(inert(f"  {name}({arguments}) = {messages[-1]['content']}"))


async def main() -> None:
    parser = argparse.ArgumentParser(description="Answers questions of arithmetic, dates and spelling with tools.")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--url", default=os.environ.get("WARMCHAT_URL", "ws://127.0.0.1:8000"))
    parser.add_argument("--must-call", action="store_true", help="require a call for every question")
    given = parser.parse_args()
    async with connect(given.url, token=os.environ.get("WARMCHAT_TOKEN")) as chat:
        # The tools persist for every later turn.
        await chat.send(messages=list(worked_examples()), options={"tools": TOOLS}, reply=False)
        for question in given.questions:
            print(f"> {question}")
            await answer(chat, question, given.must_call)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except ChatError as error:
        sys.exit(str(error))

"""Runs a chat template in transformers' Jinja sandbox, as `apply_chat_template` does, in a fraction of its time.

Every prompt is a full render, since a template may rewrite any part of the history. What is saved is transformers'
two deep copies of the messages, which are plain JSON already, and the sandbox's repeated checks of the same attribute.
"""

from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

from warmchat.prompt.template.messages import REASONING_FIELDS, TemplateMessages

DICT_ATTRIBUTES = frozenset(dir(dict))
CALLER_VARIABLES = ("_loop_vars", "_block_vars")  # Jinja adds them to a call's keywords, for functions that want them


class JinjaTemplate:
    def __init__(self, source: str) -> None:
        # An overlay has the class and the settings of transformers' environment, which all its templates share.
        sandbox = _compile_jinja_template("").environment
        overlay = sandbox.overlay()
        overlay.getattr, overlay.call = _quick_getattr(sandbox), _quick_call(sandbox)
        self._template = overlay.from_string(source)

    def render(self, messages: TemplateMessages, variables: dict[str, Any]) -> str:
        """`messages` and `variables` must hold only JSON's types, and no message a field that is None."""
        if not messages:
            raise ValueError("there are no messages")
        if not all(isinstance(document, dict) for document in variables.get("documents") or ()):
            raise TypeError("documents must be a list of objects")
        named = [each if each.keys().isdisjoint(REASONING_FIELDS) else _with_aliases(each) for each in messages]
        rendered: str = self._template.render({"tools": None, "documents": None, **variables, "messages": named})
        return rendered


def _with_aliases(message: dict[str, Any]) -> dict[str, Any]:
    """transformers gives reasoning under both of the names that most templates read."""
    reasoning = next(message[field] for field in REASONING_FIELDS if field in message)
    return {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _quick_getattr(sandbox: SandboxedEnvironment) -> Callable[[Any, str], Any]:
    """`sandbox.getattr`, which asks the sandbox once for each type and name, as its answer depends on nothing else."""
    allowed: set[tuple[type, str]] = set()

    def get(target: Any, name: str) -> Any:
        kind = type(target)
        if kind is dict and name not in DICT_ATTRIBUTES:
            return target[name] if name in target else sandbox.undefined(obj=target, name=name)
        try:
            value = getattr(target, name)
        except AttributeError:
            return sandbox.getattr(target, name)
        if callable(value) and (formatter := sandbox.wrap_str_format(value)):
            return formatter
        if (kind, name) not in allowed:
            if not sandbox.is_safe_attribute(target, name, value):
                return sandbox.unsafe_undefined(target, name)
            allowed.add((kind, name))
        return value

    return get


def _quick_call(sandbox: SandboxedEnvironment) -> Callable[..., Any]:
    """`sandbox.call`, with a shortcut for methods of strings and dicts, which were checked when they were looked up."""

    def call(context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if type(function) is not BuiltinMethodType or type(function.__self__) not in (str, dict):
            return sandbox.call(context, function, *arguments, **keywords)
        for name in CALLER_VARIABLES:
            keywords.pop(name, None)
        return function(*arguments, **keywords)

    return call

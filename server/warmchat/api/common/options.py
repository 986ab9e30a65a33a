"""Translates the fields that every dialect takes into native options."""

from collections.abc import Collection, Iterable
from typing import Any

from warmchat.api.backend import Backend
from warmchat.api.common import sampler_order
from warmchat.api.common.errors import invalid, renaming_fields
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.foreign_fields import IGNORED_FIELDS, NO_END_NAMES, OTHER_NAMES, PASSED_THROUGH, REFUSED_FIELDS
from warmchat.api.common.foreign_values import BAN, native_value, split_biases
from warmchat.prompt.template.thinking import SWITCH
from warmchat.protocol.options import Options
from warmchat.serving.model import LoadedModel


class OptionTranslator:
    """Collects native options, with the request field that each came from, for error messages."""

    def __init__(self, request: RequestFields, backend: Backend, model: LoadedModel) -> None:
        self._request, self._backend, self._template = request, backend, model.prompts.template
        self._given: dict[str, Any] = {"overflow": "error"}
        self.names = {"options": ""}
        self.loose = {"tools", "json_schema"}  # see `with_loose_schemas`
        self.is_thinking: bool | None = None  # if the request has a switch for it
        self.drops_old_reasoning = False
        if isinstance(name := request.any("model"), str) and name in backend.settings.named_assistants:
            self.put("assistant", name, "model")
        ollama_options = request.nested_object("options")
        for fields in (ollama_options, request):
            self._read_options(fields)
        if [name for fields in (ollama_options, request) for name in NO_END_NAMES if fields.take(name, bool)]:
            self._ban(token for token in model.end_tokens if token < model.token_count)
        self._finish(ollama_options, ())
        self._keep_known_template_arguments()
        self._read_thinking(request)
        self._read_reasoning(request.nested_object("reasoning"))

    def put(self, option: str, value: Any, field: str) -> None:
        if value is not None:
            self._given[option], self.names[f"options.{option}"] = value, field

    def think(self, is_on: bool) -> None:
        self.is_thinking = is_on if self.is_thinking is None else self.is_thinking
        self._add_template_arguments(self._template.thinking.for_switch(is_on))

    def effort(self, effort: str | None) -> None:
        if effort is not None:
            self._add_template_arguments(self._template.thinking.for_effort(effort))

    def logprobs(self, wanted: bool, count: int | None) -> None:
        if count and not wanted:
            raise invalid("top_logprobs", "it needs logprobs: true")
        if wanted:
            self.put("logprobs", count or 0, "top_logprobs")

    def put_tools(self, functions: list[tuple[dict[str, Any], str]]) -> None:
        """Each comes with the name of the request's field that held it."""
        self.put("tools", [{"function": function} for function, _ in functions] or None, "tools")
        self.names |= {f"options.tools.{index}.function": place for index, (_, place) in enumerate(functions)}

    def finish(self, ignored: Collection[str] = (), refused: Collection[str] = ()) -> Options:
        """Call it once every field that the dialect knows has been read."""
        for name in refused:
            self._request.refuse_unless(name, [])
        self._finish(self._request, ignored)
        given = self._given
        if given.get("top_p") == 0:  # which leaves only the likeliest token
            given |= {"top_p": 1, "top_k": 1}
        if given.get("tool_choice") not in (None, "auto", "none"):
            given.pop("json_schema", None)  # a forced call has no content for a schema to constrain
        names = {native.removeprefix("options").lstrip("."): field for native, field in self.names.items()}
        with renaming_fields(names):
            return Options.parse(given)

    def _read_options(self, fields: RequestFields) -> None:
        for name in (*PASSED_THROUGH, *OTHER_NAMES):
            if (value := fields.any(name)) is None:
                continue
            option, field = OTHER_NAMES.get(name, name), fields.name(name)
            if option == "logit_bias" and isinstance(value, list):
                value, by_word = split_biases(value, field)
                self.put("word_bias", by_word or None, field)
            if (name, value) != ("sampler_seed", -1) or "seed" not in self._given:
                self.put(option, native_value(option, name, value), field)
        if fields.take("do_sample", bool) is False:
            self.put("temperature", 0, fields.name("do_sample"))
        for name in sampler_order.FIELDS:
            if order := fields.any(name):
                is_last = sampler_order.is_temperature_last(name, order, self._given)
                self.put("temperature_last", is_last or None, fields.name(name))

    def _ban(self, tokens: Iterable[int]) -> None:
        if isinstance(biases := self._given.get("logit_bias", {}), dict):  # anything else is refused later
            self._given["logit_bias"] = biases | dict.fromkeys(map(str, tokens), BAN)

    def _read_thinking(self, request: RequestFields) -> None:
        if (is_on := request.take(SWITCH, bool)) is not None:
            self.think(is_on)
        for name in ("think", "thinking"):  # Ollama's, and Anthropic's, which others have taken up
            match request.any(name):
                case bool(is_on):
                    self.think(is_on)
                case str(effort):
                    self.effort(effort)
                case dict(given):
                    thinking = RequestFields(given, name)
                    if kind := thinking.take("type", str):
                        self.think(kind != "disabled")
                    self._put_budget(thinking, "budget_tokens")
                case None:
                    pass
                case _:
                    raise invalid(name, "expected a boolean, an effort or an object")

    def _read_reasoning(self, reasoning: RequestFields) -> None:
        """OpenAI's object, with OpenRouter's further fields."""
        if (is_on := reasoning.take("enabled", bool)) is not None:
            self.think(is_on)
        self.effort(reasoning.take("effort", str))
        if self._put_budget(reasoning, "max_tokens"):
            self.think(True)
        context = reasoning.take("context", str) or "auto"
        if context not in ("auto", "current_turn", "all_turns"):
            raise invalid("reasoning.context", "expected auto, current_turn or all_turns")
        if context != "auto":
            self.drops_old_reasoning = context == "current_turn"
            self._add_template_arguments(self._template.thinking.for_history(keeps=context == "all_turns"))
        reasoning.refuse_unless("mode", "standard")
        reasoning.refuse_unless("experimental", {})
        # No summary is made, since the full reasoning is returned.
        self._note_unread(reasoning, ("summary", "generate_summary", "exclude"))

    def _put_budget(self, fields: RequestFields, name: str) -> Any:
        budget = native_value("reasoning_tokens", name, fields.any(name))
        self.put("reasoning_tokens", budget, fields.name(name))
        return budget

    def _finish(self, fields: RequestFields, ignored: Collection[str]) -> None:
        for name in fields.unread():
            if name in REFUSED_FIELDS:
                fields.refuse_unless(name, *REFUSED_FIELDS[name])
        self._note_unread(fields, {*IGNORED_FIELDS, *ignored})

    def _note_unread(self, fields: RequestFields, ignored: Collection[str]) -> None:
        self._backend.unknown_fields.note(map(fields.name, fields.unread(ignored)))

    def _keep_known_template_arguments(self) -> None:
        """One that the template never reads cannot change the answer."""
        arguments, field = self._given.get("template_args", {}), self.names.get("options.template_args", "")
        if not isinstance(arguments, dict):
            raise invalid(field, "expected an object")
        known = {name: value for name, value in arguments.items() if name in self._template.variables}
        self._backend.unknown_fields.note(f"{field}.{name}" for name in arguments.keys() - known.keys() - {SWITCH})
        self._given["template_args"] = known or None
        if isinstance(arguments.get(SWITCH), bool):
            self.think(arguments[SWITCH])

    def _add_template_arguments(self, arguments: dict[str, Any]) -> None:
        """Those that are there already stay as they are."""
        self._given["template_args"] = arguments | (self._given["template_args"] or {}) or None

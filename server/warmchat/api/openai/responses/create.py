"""Creates a response, for either transport, and the HTTP routes of `/v1/responses`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect

from warmchat.api.backend import Backend
from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import ApiError, invalid, renaming_fields, unsupported
from warmchat.api.common.fields import RequestFields
from warmchat.api.openai.dialect import OPENAI
from warmchat.api.openai.messages import MessageConverter, with_hint
from warmchat.api.openai.responses.events import Event, ResponseEvents
from warmchat.api.openai.responses.request import ResponseRequest, parse_request
from warmchat.api.openai.responses.store import History, ResponseStore
from warmchat.cache.types import NO_SESSION
from warmchat.prompt.history import system_message, without_old_reasoning
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message
from warmchat.serving.generator import Generator
from warmchat.sessions.chains import ResponseId, check_size
from warmchat.sessions.completions import Completion, CompletionRequest, run_completion
from warmchat.sessions.services import Services
from warmchat.sessions.sizes import measured_size

ROUTE = "/v1/responses"
Emit = Callable[[Iterable[Event]], Awaitable[None]]

# Ends a cache-warming prompt that has no user message yet, so that the template writes what precedes one.
DUMMY_MESSAGE = Message(id="unasked", parent="", turn="", role="user", content="?")


def _non_null_fields(item: dict[str, Any]) -> set[str]:
    return {name for name, value in item.items() if value is not None}


def _check_results(history: History, inputs: list[Message]) -> None:
    calls = {call["id"] for message in (*history.path, *inputs) for call in message.get("tool_calls", ())}
    for message in inputs:
        if (call := message.get("tool_call_id")) and call not in calls:
            raise invalid("input", f"no function call has the call_id {call[:64]!r}")


async def parsed_request(
    backend: Backend, generator: Generator, owner: str, fields: RequestFields, history: History
) -> ResponseRequest:
    parse = partial(parse_request, fields, backend, generator.model, history.path[-1:])
    return await backend.services.workers.run_if_large(owner, [fields.given, history.path[-1:]], parse)


async def read_inputs(
    request: ResponseRequest, store: ResponseStore, services: Services, owner: str
) -> MessageConverter:
    items = list(request.items)
    references = await services.workers.run_if_large(owner, items, lambda: _references(items))
    for index in references:
        items[index] = await store.item(RequestFields(items[index], f"input.{index}").require("id", str))
        if not items[index]:
            raise ApiError(404, "item_not_found", f"input.{index}: there is no such item", f"input.{index}")
        await asyncio.sleep(0)
    converter = MessageConverter(system_is_fixed=services.settings.has_system_prompt(request.options.assistant))
    each_item = (RequestFields(item, f"input.{index}") for index, item in enumerate(items))
    await services.workers.run_if_large(owner, items, lambda: converter.add_items(each_item))
    await converter.read_files(services, owner)
    return converter


def _references(items: list[Any]) -> list[int]:
    """The indices of the items that only name a stored one."""
    return [
        index
        for index, item in enumerate(items)
        if isinstance(item, dict) and (item.get("type") == "item_reference" or _non_null_fields(item) == {"id"})
    ]


def conversation_path(request: ResponseRequest, history: History, inputs: list[Message]) -> list[Message]:
    # A response that only warmed the cache has an empty reply, and so has one that was deleted.
    earlier = [each for each in history.path if each["role"] != "assistant" or each["content"] or "tool_calls" in each]
    path = [*earlier, *inputs]
    if request.drops_old_reasoning:
        path = without_old_reasoning(path)
    if request.instructions:
        path.insert(0, system_message(request.instructions))
    return path


def _path(request: ResponseRequest, history: History, inputs: list[Message]) -> list[Message]:
    path = conversation_path(request, history, inputs)
    if request.generate and not path:
        raise invalid("input", "there is nothing to reply to")
    awaits_reply = bool(path) and path[-1]["role"] in ("user", "tool")
    if not request.generate and not awaits_reply:
        path.append(DUMMY_MESSAGE)
    return path


def _reply_message(response_id: ResponseId, completion: Completion, response: dict[str, Any]) -> Message:
    reply = Message(
        id=response_id.reply, parent="", turn="", role="assistant", content="", reason="stop", response=response
    )
    for output in completion.outputs:  # one, or none for a request that only warms the cache
        assert output.end
        reply["content"], reply["reason"] = output.text, output.end.finish_reason
        if output.reasoning:
            reply["reasoning"] = output.reasoning
        if output.end.calls:
            reply["tool_calls"] = output.end.calls
    if window := completion.window:
        reply["window"], reply["dropped"] = window, completion.dropped
    reply["model"] = response["model"]
    reply["usage"] = completion.usage.for_message()
    return reply


def _completion_request(
    owner: str, request: ResponseRequest, history: History, inputs: MessageConverter, cache_name: str
) -> CompletionRequest:
    return CompletionRequest(
        owner,
        ROUTE,
        with_hint(_path(request, history, inputs.messages), request.hint),
        request.options,
        inputs.images,
        n=1 if request.generate else 0,
        cache_name=cache_name,
        tokenizer_cache=history.tokenizer_cache,
        today=history.today,
        loose=request.loose,
        is_stored=True,
    )


async def create(
    backend: Backend,
    generator: Generator,
    store: ResponseStore,
    owner: str,
    fields: RequestFields,
    emit: Emit,
    on_start: Callable[[ResponseEvents], None] = lambda _: None,
) -> Event | ApiError:
    """Returns the response, or an error that has already been sent as an event.

    An error before the first event is raised.
    """
    services = backend.services
    with ExitStack() as cleanup:
        events = None
        try:
            async with (
                store.continuing(fields.take("previous_response_id", str)) as history,
                AsyncExitStack() as running,
            ):
                request = await parsed_request(backend, generator, owner, fields, history)
                inputs = await read_inputs(request, store, services, owner)
                size = await measured_size(services.workers, owner, inputs.messages)
                _check_results(history, inputs.messages)
                check_size(history.size + size, services.settings)
                if history.is_busy and request.store:
                    raise Refusal("busy", "a reply is running in this conversation")
                response_id = ResponseId.new(history.last_stored.chain if history.last_stored else None)
                # Cache the KV under the chain's session, so that deleting a stored response also frees the KV of
                # unstored ones that continue it.
                kv_owner = history.last_stored or (response_id if request.store else None)
                if kv_owner:
                    cleanup.callback(lambda: services.tasks.spawn(store.forget_if_unstored(kv_owner)))
                cache_name = store.cache_name(kv_owner) if kv_owner else NO_SESSION
                completion_request = _completion_request(owner, request, history, inputs, cache_name)
                with renaming_fields(request.names | {"content": "input", "messages": "input"}):
                    completion = await running.enter_async_context(
                        run_completion(services, generator, completion_request)
                    )
                events = ResponseEvents(response_id, request.echo, request.catalog, completion, generator.model)
                on_start(events)
                await emit(events.begin())
                async for _, update in completion.updates():
                    await emit(events.on_update(update))
                events.finish()
                reply = _reply_message(response_id, completion, events.response)
                size += await measured_size(services.workers, owner, [reply])
            if request.store:
                await store.save(response_id, history, [*inputs.messages, reply])
            else:
                store.remember(response_id, history, [*inputs.messages, reply], size)
        except Exception as error:
            if not events or isinstance(error, ClientDisconnect):
                raise
            await emit(events.fail(failure := ApiError.of(error).reported(backend.metrics, OPENAI.name, ROUTE)))
            return failure
    await emit([events.last()])
    return events.response


async def post(api_call: ApiCall, generator: Generator) -> dict[str, Any] | None:
    fields = RequestFields(api_call.body)
    is_streamed = fields.take("stream", bool)

    async def emit(events: Iterable[Event]) -> None:
        if is_streamed:
            await api_call.events(events)
        else:
            list(events)  # consuming the events builds the response

    store = ResponseStore(api_call.backend, api_call.owner)
    outcome = await create(api_call.backend, generator, store, api_call.owner, fields, emit)
    if is_streamed:
        return None
    if isinstance(outcome, ApiError):
        raise outcome
    return outcome


async def one_response(api_call: ApiCall) -> dict[str, Any]:
    store, request = ResponseStore(api_call.backend, api_call.owner), api_call.request
    wanted: str = request.path_params["id"]
    if request.query_params.get("stream", "false").lower() != "false":
        raise unsupported("stream", "a response's events are not kept")
    if request.method == "DELETE":
        if await store.delete(wanted):
            return {"id": wanted, "object": "response.deleted", "deleted": True}
    elif history := await store.find(wanted):
        return history.path[-1]["response"]
    raise ApiError(404, "not_found", "there is no such response")

"""Creates a response, for either transport, and the HTTP routes of `/v1/responses`."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from typing import Any

from starlette.requests import ClientDisconnect

from warmchat.api.openai.endpoint import ApiCall
from warmchat.api.openai.errors import ApiError, invalid, renamed, unsupported
from warmchat.api.openai.fields import Fields
from warmchat.api.openai.messages import Gathered, with_hint
from warmchat.api.openai.response_events import Event, ResponseEvents
from warmchat.api.openai.response_request import ResponseRequest, read_request
from warmchat.api.openai.response_store import History, ResponseStore, previous_not_found
from warmchat.cache.interface import NO_SESSION
from warmchat.prompt.history import system_message
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message
from warmchat.sessions.chains import ResponseId, check_size, size_of
from warmchat.sessions.completions import Completion, CompletionRequest, run_completion
from warmchat.sessions.services import Services

Emit = Callable[[Iterable[Event]], Awaitable[None]]

# When there is nothing to reply to yet, this lets the template write what comes before a user's text.
UNASKED = Message(id="unasked", parent="", turn="", role="user", content="?")


def _named(item: dict[str, Any]) -> set[str]:
    return {name for name, value in item.items() if value is not None}


def _check_results(history: History, inputs: list[Message]) -> None:
    calls = {call["id"] for message in (*history.path, *inputs) for call in message.get("tool_calls", ())}
    for message in inputs:
        if message["role"] == "tool" and (call := message.get("tool_call_id", "")) not in calls:
            raise invalid("input", f"no function call has the call_id {call[:64]!r}")


async def _inputs(request: ResponseRequest, kept: ResponseStore, services: Services) -> Gathered:
    items = []
    for index, item in enumerate(request.items):
        is_reference = isinstance(item, dict) and (item.get("type") == "item_reference" or _named(item) == {"id"})
        if is_reference and not (item := await kept.item(Fields(item, f"input.{index}").need("id", str))):
            raise ApiError(404, "item_not_found", f"input.{index}: there is no such item", f"input.{index}")
        items.append(Fields(item, f"input.{index}"))
    gathered = Gathered(system_is_fixed=services.settings.system_prompt is not None)
    gathered.add_items(items)
    return gathered


def _path(request: ResponseRequest, history: History, inputs: list[Message]) -> list[Message]:
    # A response that only warmed the cache has an empty reply, and so has one that was deleted.
    said = [each for each in history.path if each["role"] != "assistant" or each["content"] or "tool_calls" in each]
    path = [*([system_message(request.instructions)] if request.instructions else []), *said, *inputs]
    if request.generate and not path:
        raise invalid("input", "there is nothing to reply to")
    return path if request.generate or (path and path[-1]["role"] in ("user", "tool")) else [*path, UNASKED]


def _reply(own_id: ResponseId, completion: Completion, response: dict[str, Any]) -> Message:
    reply = Message(id=own_id.reply, parent="", turn="", role="assistant", content="", reason="stop", response=response)
    for output in completion.outputs:  # one, or none for a request that only warms the cache
        assert output.end
        reply["content"], reply["reason"] = output.text, output.end.finish_reason
        if output.reasoning:
            reply["reasoning"] = output.reasoning
        if output.end.calls:
            reply["tool_calls"] = output.end.calls
    reply["usage"] = completion.usage.for_message()
    return reply


async def create(services: Services, kept: ResponseStore, owner: str, fields: Fields, emit: Emit) -> Event | ApiError:
    """Gives the response, or an error that its events have already told of. An earlier error is raised."""
    request = read_request(fields, services)
    if not (history := await kept.find(request.previous) if request.previous else History()):
        raise previous_not_found()
    inputs = await _inputs(request, kept, services)
    _check_results(history, inputs.messages)
    check_size(history.size + size_of(inputs.messages), services.settings)
    if history.is_busy and request.store:
        raise Refusal("busy", "a reply is running in this conversation")
    own_id = ResponseId.new(history.stored.chain if history.stored else None)
    path = with_hint(_path(request, history, inputs.messages), request.hint)
    # Deleting a stored response frees the KV of all that goes on from it, stored or not.
    holder = own_id if request.store and not history.stored else history.anchor
    cache = kept.cache_name(holder) if holder else NO_SESSION
    completion_request = CompletionRequest(
        owner,
        path,
        request.options,
        inputs.images,
        int(request.generate),
        cache,
        history.tokenizer_cache,
        history.today,
    )
    with renamed(request.names | {"content": "input", "messages": "input"}), ExitStack() as afterwards:
        if holder:
            afterwards.callback(lambda: services.tasks.spawn(kept.tidy(holder)))
        async with run_completion(services, completion_request) as completion:
            events = ResponseEvents(own_id, request.echo, completion, services.generator.model)
            await emit(events.begin())
            try:
                async for _, update in completion.updates():
                    await emit(events.take(update))
                events.finish()
                messages = [*inputs.messages, _reply(own_id, completion, events.response)]
                if request.store:
                    await kept.store(own_id, history, messages)
                else:
                    kept.remember(own_id, history, messages)
            except ClientDisconnect:
                raise
            except Exception as error:
                await emit(events.fail(failure := ApiError.of(error).counted(services.generator.metrics)))
                return failure
    await emit([events.last()])
    return events.response


async def post(api_call: ApiCall) -> dict[str, Any] | None:
    fields = Fields(api_call.body)
    is_streamed = fields.take("stream", bool)

    async def emit(events: Iterable[Event]) -> None:
        if is_streamed:
            await api_call.events(events)
        else:
            list(events)  # they build the response

    kept = ResponseStore(api_call.backend, api_call.owner)
    outcome = await create(api_call.backend.services, kept, api_call.owner, fields, emit)
    if is_streamed:
        return None
    if isinstance(outcome, ApiError):
        raise outcome
    return outcome


async def one_response(api_call: ApiCall) -> dict[str, Any]:
    kept, request = ResponseStore(api_call.backend, api_call.owner), api_call.request
    wanted: str = request.path_params["id"]
    if request.query_params.get("stream", "false").lower() != "false":
        raise unsupported("stream", "a response's events are not kept")
    if request.method == "DELETE":
        if await kept.delete(wanted):
            return {"id": wanted, "object": "response.deleted", "deleted": True}
    elif history := await kept.find(wanted):
        return history.path[-1]["response"]
    raise ApiError(404, "not_found", "there is no such response")

"""Runs a request/response API's replies. Unlike turns they are not logged, and they stop when their client leaves."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial

from warmchat.cache.types import NO_SESSION
from warmchat.prompt.builder import Prompt
from warmchat.prompt.history import HistoryRule, openai_history
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import ImageUrl, Message, PromptScore, Window, text_of
from warmchat.protocol.options import Options
from warmchat.serving.generator import Generator
from warmchat.serving.input_processor import ConversationCache
from warmchat.serving.job import Job
from warmchat.serving.pool.registry import ModelNotLoaded
from warmchat.serving.stream import ReplyStream
from warmchat.serving.updates import ReplyUpdate
from warmchat.serving.usage import TokenUsage, request_usage
from warmchat.sessions.completion_output import CompletionOutput
from warmchat.sessions.completion_tools import CompletionTools
from warmchat.sessions.daily_usage import check_allowance, count_usage
from warmchat.sessions.read_ahead import dummy_input
from warmchat.sessions.services import Services
from warmchat.sessions.tasks import retrieve_exception

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    owner: str
    route: str  # for logs
    path: Sequence[Message]  # goes into the prompt in this order
    options: Options
    images: Sequence[tuple[str, ImageUrl]] = ()  # those not checked before, each with its field's name
    n: int = 1  # the number of replies; with 0, the prompt is only prefilled
    cache_name: str = NO_SESSION  # of the session whose deletion frees the KV
    tokenizer_cache: ConversationCache | None = None
    today: date = field(default_factory=date.today)
    rule: HistoryRule = openai_history
    raw_prompt: str | Sequence[int] | None = None  # in place of `path`, for no template
    loose: Collection[str] = ()  # see `with_loose_schemas`
    is_stored: bool = False  # so every image must be checked, and not only those that fit into the prompt


class Completion:
    """A request's `n` replies. Get one from `run_completion`."""

    def __init__(
        self, services: Services, generator: Generator, request: CompletionRequest, options: Options, cleanup: ExitStack
    ) -> None:
        self._services = services
        self._generator = generator
        self._request = request
        self._cleanup = cleanup
        self.options = options  # resolved
        self.outputs: list[CompletionOutput] = []
        self.prompt_tokens = self.dropped = 0
        self.window: Window | None = None
        self._continues = False  # whether the reply continues the path's last message
        self._started_at = time.monotonic()
        self._jobs: list[Job] = []
        self._prefill: CompletionOutput | None = None  # of a prompt-only job that runs before the replies

    @property
    def usage(self) -> TokenUsage:
        """Available once `updates` has ended."""
        first = self._prefill or self.outputs[0]
        return request_usage(first.usage, [output.usage for output in self.outputs])

    @property
    def prompt_scores(self) -> list[PromptScore] | None:
        """Likewise."""
        end = (self._prefill or self.outputs[0]).end
        return end.prompt_scores if end else None

    def interrupt(self) -> None:
        """End the replies early. They keep what they have, and their reason is `cancelled`."""
        for output in self.outputs:
            output.interrupt()

    async def start(self, prompt: Prompt) -> None:
        """Build every job before starting any, so that a refused request does no work in the engine."""
        request, seed, self.prompt_tokens = self._request, self.options.seed or 0, len(prompt.tokens)
        self.window, self.dropped, self._continues = prompt.window, prompt.dropped, bool(prompt.opening)
        if request.n:
            job = await self._build_job(prompt, self.options, reply=True)
            seeds = [seed + index if seed < 2**62 else seed - index for index in range(1, request.n)]
            self._jobs = [job, *await self._generator.inputs.with_seeds(request.owner, job, seeds)]
        # Only finished pages are shared, so replies that started together would each prefill the whole prompt.
        shares_prefill = request.n > 1 and self._generator.can_share_kv
        if shares_prefill or request.n == 0:
            self._prefill = self._start_job(await self._build_job(prompt, self.options, reply=False))
        else:
            self.outputs = [self._start_job(job) for job in self._jobs]

    async def updates(self) -> AsyncIterator[tuple[int, ReplyUpdate]]:
        """Each update with its reply's index, until all replies have ended."""
        if self._prefill:
            while not self._prefill.end:
                update = await self._prefill.next()
                yield 0, ReplyUpdate(status=update.status)
            self.outputs = [self._start_job(job) for job in self._jobs]
        if len(self.outputs) == 1:
            while not self.outputs[0].end:
                yield 0, await self.outputs[0].next()
            return
        waiting = {_next_update(output): index for index, output in enumerate(self.outputs)}
        self._cleanup.callback(lambda: [task.cancel() for task in waiting])
        while waiting:
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                index = waiting.pop(task)
                yield index, task.result()
                if not self.outputs[index].end:
                    waiting[_next_update(self.outputs[index])] = index

    def read_ahead(self) -> None:
        """Prefill the reply as the next request will have it, up to that request's new text."""
        request, services = self._request, self._services
        end = self.outputs[0].end if len(self.outputs) == 1 else None
        is_chat = request.raw_prompt is None and not services.assistants.toolbox(self.options.assistant)
        if services.settings.no_read_ahead or not (is_chat and end and end.reason in ("stop", "length")):
            return
        output, path = self.outputs[0], list(request.path)
        opening = text_of(path.pop()) if self._continues else ""
        reply = Message(id="reply", parent="", turn="", role="assistant", content=opening + output.text)
        if end.calls:  # clients send reasoning back within a tool loop, and templates drop it afterwards
            reply["tool_calls"], reply["reasoning"] = end.calls, output.reasoning
        follow_up = replace(request, path=[*path, reply, *dummy_input(reply)], images=(), is_stored=False)
        prefetch = partial(_prefetch, services, self._generator.model.name, follow_up, self.options)
        services.follow_ups.schedule(request.owner, prefetch)

    def log_end(self) -> None:
        """With the figures that a native turn is logged with."""
        outputs, figures = [*filter(None, [self._prefill]), *self.outputs], dict[str, object]()
        if all(output.end for output in outputs):
            figures = dict(self.usage.for_message())
        if first_token_at := min(filter(None, (output.first_token_at for output in outputs)), default=None):
            figures["first_token_ms"] = round(1000 * (first_token_at - self._started_at), 2)
        figures["total_ms"] = round(1000 * (time.monotonic() - self._started_at), 2)
        reason = outputs[-1].end.finish_reason if outputs[-1].end else "cancelled"
        labels = {"route": self._request.route, "model": self._generator.model.name, "identity": self._request.owner}
        if self.options.assistant:
            labels["assistant"] = self.options.assistant
        log.info("A request has ended", extra={**labels, "reason": reason, **figures})

    async def count_usage(self) -> None:
        """Also for a request that its client has left."""
        first = self._prefill or self.outputs[0]
        ended = first.end.usage if first.end else TokenUsage(self.prompt_tokens)
        prompt_tokens = ended.prompt_tokens + sum(output.earlier_prompts for output in self.outputs)
        usage = TokenUsage(prompt_tokens, ended.cached_tokens, sum(output.generated for output in self.outputs))
        await asyncio.shield(self._services.tasks.spawn(count_usage(self._services.store, self._request.owner, usage)))

    async def _build_job(self, prompt: Prompt, options: Options, *, reply: bool) -> Job:
        request = self._request
        return await self._generator.inputs.job_for(request.owner, prompt, options, reply=reply, loose=request.loose)

    def _start_job(self, job: Job) -> CompletionOutput:
        toolbox = self._services.assistants.toolbox(job.options.assistant)
        tools = CompletionTools(toolbox, self._request.owner, job.options, self._start_step) if toolbox else None
        remember = partial(self._services.written_calls.remember, self._request.owner)
        return CompletionOutput(self._start_stream(job), job.end_tokens, tools, remember)

    async def _start_step(self, added: Sequence[Message], options: Options) -> ReplyStream:
        request = replace(self._request, path=[*self._request.path, *added], images=())
        prompt = await build_prompt(self._services, self._generator, request, options)
        return self._start_stream(await self._build_job(prompt, options, reply=True))

    def _start_stream(self, job: Job) -> ReplyStream:
        stream = self._generator.start(job, self._request.owner, self._request.cache_name)
        self._cleanup.callback(stream.cancel)
        return stream


def _next_update(output: CompletionOutput) -> asyncio.Task[ReplyUpdate]:
    task = asyncio.create_task(output.next())
    task.add_done_callback(retrieve_exception)  # only the first failure is raised
    return task


async def resolve_options(services: Services, generator: Generator, given: Options) -> Options:
    """With those of the assistant that they name, if any."""
    inherited = services.assistants.with_options({"assistant": given.assistant} if given.assistant else {})
    return generator.resolve_options(given, await services.assistants.with_tools(inherited, given))


async def build_prompt(
    services: Services, generator: Generator, request: CompletionRequest, options: Options | None = None
) -> Prompt:
    """`options` are the request's, if they have been resolved already."""
    owner, inputs = request.owner, generator.inputs
    options = options or await resolve_options(services, generator, request.options)
    if request.raw_prompt is not None:
        return await inputs.build_raw_prompt(owner, request.raw_prompt, options)
    tokenizer_cache = request.tokenizer_cache or services.tokenizer_caches.of(owner, request.path)
    today, images = request.today, request.images
    path = request.path
    if calling := [message["tool_calls"] for message in path if "tool_calls" in message]:
        path = await services.workers.run_if_large(
            owner, calling, partial(services.written_calls.as_written, owner, path)
        )
    prompt = await inputs.build_prompt(owner, path, options, today, tokenizer_cache, request.rule, images)
    if not request.tokenizer_cache:  # the last prompt holds the whole request, and no `prepare` came before this one
        tokenizer_cache.of(generator.model.prompts).forget_last_prompt()
    if request.is_stored:
        await inputs.check_images(owner, path, images, tokenizer_cache)
    return prompt


async def _prefetch(services: Services, model: str, request: CompletionRequest, options: Options) -> None:
    if not services.quota.busy:
        with suppress(ModelNotLoaded, Refusal), services.models.claim_loaded(model) as claim:
            prompt = await build_prompt(services, claim.service, request, options)
            claim.service.prefetch(prompt, request.owner, request.cache_name, "history")


@asynccontextmanager
async def run_completion(
    services: Services, generator: Generator, request: CompletionRequest
) -> AsyncIterator[Completion]:
    """Start the replies, or raise `Refusal`. Each counts as a turn in the quota, and leaving the block cancels them.

    The caller holds a claim on the model.
    """
    services.follow_ups.cancel(request.owner)
    with ExitStack() as cleanup:
        for _ in range(max(1, request.n)):
            cleanup.enter_context(services.quota.request(request.owner))
        await check_allowance(services.store, request.owner, services.settings.assistant(request.options.assistant))
        options = await resolve_options(services, generator, request.options)
        completion = Completion(services, generator, request, options, cleanup)
        await completion.start(await build_prompt(services, generator, request, options))
        cleanup.callback(completion.log_end)
        try:
            yield completion
            completion.read_ahead()
        finally:
            cleanup.close()
            await completion.count_usage()

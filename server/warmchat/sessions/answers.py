"""Replies that are not logged as turns, and that stop as soon as nobody is waiting for them."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from datetime import date

from warmchat.cache.interface import NO_SESSION
from warmchat.prompt.history import read_as_sent
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import ImageUrl, Message, TokenScore
from warmchat.protocol.options import Options
from warmchat.serving.job import Job
from warmchat.serving.reply import End, Reply, Update
from warmchat.sessions.services import Services
from warmchat.store.interface import SessionKey


@dataclass(frozen=True, slots=True)
class Question:
    owner: str
    path: Sequence[Message]  # read in the order given
    options: Options
    images: Sequence[tuple[str, ImageUrl]] = ()  # those not checked before, each with its field
    count: int = 1  # of answers; with none, the prompt is only read
    cache: str = NO_SESSION  # the session whose deletion frees the KV
    tokenizer_cache: TokenizerCache | None = None
    today: date = field(default_factory=date.today)


class Answer:
    """One reply, and all of it so far."""

    def __init__(self, job: Job, reply: Reply) -> None:
        self._job, self._reply = job, reply
        self.prompt_tokens = len(job.prompt.tokens)
        self.text = self.reasoning = ""
        self.tokens = self.reasoning_tokens = 0
        self.scores: list[TokenScore] = []
        self.end: End | None = None

    async def next(self) -> Update:
        """Its scores are those of the content alone. Raises `Refusal` if the reply fails."""
        update = await self._reply.next()
        if update.end and update.end.reason not in ("stop", "length"):
            raise Refusal("internal", update.end.error or "the reply was broken off")
        update.scores = [each for each in update.scores[update.thought :] if each["id"] not in self._job.end_tokens]
        self.reasoning_tokens = self.tokens + update.thought if update.thought else self.reasoning_tokens
        self.text, self.reasoning = self.text + update.text, self.reasoning + update.reasoning
        self.tokens += len(update.tokens)
        self.scores += update.scores
        self.end = update.end
        return update


class Answers:
    def __init__(self, services: Services, question: Question, held: ExitStack) -> None:
        self._services, self._question, self._held = services, question, held
        self._tokenizer_cache = question.tokenizer_cache or services.tokenizer_caches.of(question.owner, question.path)
        self.options = services.generator.resolve(question.options, {})
        self.all: list[Answer] = []
        self._jobs: list[Job] = []
        self._reading: Job | None = None
        self._first: Answer | None = None

    @property
    def prompt_tokens(self) -> int:
        return self._first.prompt_tokens if self._first else 0

    @property
    def cached_tokens(self) -> int:
        return (self._first and self._first.end and self._first.end.counts.cached) or 0

    async def check(self) -> None:
        question, seed = self._question, self.options.seed or 0
        await self._services.check_images(question.owner, question.images, self._tokenizer_cache)
        for index in range(question.count):
            own = Options(seed=seed + index if seed < 2**62 else seed - index).over(self.options)
            self._jobs.append(await self._job(own, reply=True))
        # Pages are shared only once they are finished, so several answers would each read the whole prompt.
        is_shared = question.count > 1 and self._services.generator.model.cache.capabilities.can_share
        if is_shared or not question.count:
            self._reading = await self._job(self.options, reply=False)

    def start(self) -> None:
        self.all = [] if self._reading else [self._start(job) for job in self._jobs]
        if self._reading:
            self._start(self._reading)

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """Each with its answer's index, until all have ended."""
        if self._reading:
            while self._first and not self._first.end:
                if (update := await self._first.next()).status:
                    yield 0, update
            self.all = [self._start(job) for job in self._jobs]
        if len(self.all) == 1:
            while not self.all[0].end:
                yield 0, await self.all[0].next()
            return
        waiting = {self._ask(answer): index for index, answer in enumerate(self.all)}
        self._held.callback(lambda: [task.cancel() for task in waiting])
        while waiting:
            for task in (await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED))[0]:
                yield (index := waiting.pop(task)), task.result()
                if not self.all[index].end:
                    waiting[self._ask(self.all[index])] = index

    def _ask(self, answer: Answer) -> asyncio.Task[Update]:
        task = asyncio.create_task(answer.next())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # only the first failure is raised
        return task

    async def _job(self, options: Options, *, reply: bool) -> Job:
        asked = self._question
        return await self._services.build_job(
            asked.owner, asked.path, options, asked.today, self._tokenizer_cache, read_as_sent, reply=reply
        )

    def _start(self, job: Job) -> Answer:
        reply = self._services.generator.start(job, self._question.owner, self._question.cache)
        self._held.callback(reply.cancel)
        answer = Answer(job, reply)
        self._first = self._first or answer
        return answer


@asynccontextmanager
async def answering(services: Services, question: Question) -> AsyncIterator[Answers]:
    """Raises `Refusal` before any work begins. Each answer counts as a turn, and leaving stops them all."""
    with ExitStack() as held:
        for _ in range(max(1, question.count)):
            held.enter_context(services.quota.turn(SessionKey(question.owner, f" {secrets.token_hex(8)}")))
        answers = Answers(services, question, held)
        await answers.check()
        answers.start()
        yield answers

"""One engine's process: whether it is up, what kind it is, and whether it suits the model."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from warmchat.errors import StartupError
from warmchat.output.vocabulary import Vocabulary
from warmchat.serving.outside.completions_server import Sglang, Vllm
from warmchat.serving.outside.dialect import Dialect
from warmchat.serving.outside.link import KEY_VARIABLE, Broken, Failed, Link, Unavailable
from warmchat.serving.outside.llama_server import LlamaServer
from warmchat.serving.outside.slots import Conversation, Slot, Slots

log = logging.getLogger(__name__)

SAMPLE = "The keeper's 12 ships, été, καλημέρα, 你好, 🦩.\n\n    def f(x):\n\treturn x ** 2"
PROBE_TOKENS = 160  # more than a block of any engine's cache
CHECK_SECONDS, RETRY_SECONDS = 2.0, 0.25
COMPLETIONS_SERVERS = {"vllm": Vllm, "sglang": Sglang}


@dataclass(slots=True)
class Needs:
    """What each engine must offer."""

    model: str
    vocabulary: Vocabulary
    control_tokens: dict[str, int]  # those that the template writes
    must_isolate: bool  # there may be several identities
    may_be_shared: bool  # with other replicas
    like: Dialect | None = None  # once the server has started: its kind of engine, with the least context
    context: int = 0


class EngineServer:
    """Use it on the outside engine's event loop."""

    def __init__(self, link: Link, needs: Needs) -> None:
        self.link, self._needs = link, needs
        self.dialect: Dialect | None = None  # None while it is down
        self.problem = ""  # why it is down
        self.slots = Slots(0)
        self._users: set[asyncio.Timeout] = set()

    async def connect(self) -> None:
        """Raises `StartupError` if it will never do, and `Unavailable` if it may later."""
        try:
            dialect = await self._identify()
            self._check_kind(dialect)
            tokens = await self._check_tokens(dialect)
            probe = (tokens * PROBE_TOKENS)[: min(PROBE_TOKENS, dialect.context // 2)]
            await dialect.check_cache(probe, must_isolate=self._needs.must_isolate)
        except Failed as error:
            is_locked = error.status in (401, 403)
            raise StartupError(f"it refuses the key: set {KEY_VARIABLE}" if is_locked else str(error)) from None
        except (LookupError, TypeError):
            raise StartupError("its answers lack a field: upgrade it") from None
        self.dialect, self.slots, self.problem = dialect, Slots(dialect.slot_count), ""

    async def watch(self) -> None:
        """Notice when it goes down or hangs, and check it afresh when it is back."""
        while True:
            await asyncio.sleep(CHECK_SECONDS if self.dialect else RETRY_SECONDS)
            if self.dialect:
                await self._check_health()
                continue
            try:
                await self.connect()
                log.info("An engine is up", extra={"engine": self.link.url})
            except Unavailable as error:
                self._set_down(str(error))
            except StartupError as error:
                self._set_down(str(error))
                await asyncio.sleep(CHECK_SECONDS)

    @asynccontextmanager
    async def seat(
        self, conversation: Conversation, on_wait: Callable[[], None]
    ) -> AsyncIterator[tuple[Dialect, Slot]]:
        """Hold a slot. If the engine goes down meanwhile, the block is ended with `Broken`."""
        dialect = self.dialect
        assert dialect
        try:
            async with asyncio.timeout(None) as scope:
                self._users.add(scope)
                try:
                    async with self.slots.take(conversation, on_wait) as slot:
                        yield dialect, slot
                finally:
                    self._users.discard(scope)
        except TimeoutError:
            raise Broken(self.problem) from None
        except Unavailable:
            await self._check_health()
            raise

    async def _check_health(self) -> None:
        try:
            if self.dialect:
                await self.link.get(self.dialect.health_path)
        except (Unavailable, Failed) as error:
            self._set_down(str(error))

    def _set_down(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("An engine is down", extra={"engine": self.link.url, "reason": problem})
        self.dialect, self.problem, self.slots = None, problem, Slots(0)
        while self._users:
            self._users.pop().reschedule(0)

    async def _identify(self) -> Dialect:
        link, vocabulary = self.link, self._needs.vocabulary
        try:
            properties = await link.get("/props")
        except Failed as error:
            if error.status in (401, 403):
                raise
        else:
            if properties.get("role") == "router":
                raise StartupError("it is a router for several models: start llama-server with one")
            return LlamaServer(link, vocabulary, properties)
        with suppress(KeyError, IndexError):
            cards = await self._cards()
            card = next((each for each in cards if each["id"] == self._needs.model), cards[0])
            return COMPLETIONS_SERVERS[card["owned_by"]](link, vocabulary, card)
        raise StartupError("expected llama-server, vLLM or SGLang there")

    async def _cards(self) -> list[dict[str, str]]:
        try:
            return list((await self.link.get("/v1/models"))["data"])
        except Failed as error:
            if error.status in (401, 403):
                raise
            return []

    def _check_kind(self, dialect: Dialect) -> None:
        needs = self._needs
        if needs.like and needs.like.name != dialect.name:
            raise StartupError(f"it is {dialect.name}, and another engine is {needs.like.name}: use one kind")
        if dialect.context < needs.context:
            raise StartupError(f"its context of {dialect.context} tokens is less than the {needs.context} in use")
        if isinstance(dialect, LlamaServer) and needs.must_isolate and needs.may_be_shared:
            raise StartupError(
                "llama-server has no cache salt, so replicas that share one would mix their identities' KV: "
                "give this replica a llama-server of its own, and pass --own-engine"
            )

    async def _check_tokens(self, dialect: Dialect) -> list[int]:
        """Only ids are sent, so it does not matter where the engine would cut a text, but what each id means."""
        vocabulary, problem = self._needs.vocabulary, f"its tokenizer is not that of {self._needs.model}"
        tokens = await dialect.tokenize(SAMPLE)
        if vocabulary.spell(tokens).strip() != vocabulary.spell(vocabulary.encode(SAMPLE)).strip():
            raise StartupError(f"{problem}: give --model the model that it serves")
        controls = self._needs.control_tokens
        theirs = await dialect.tokenize("".join(controls)) if controls else []
        if differing := next((text for text, token in controls.items() if token not in theirs), None):
            raise StartupError(f"{problem}, as it has another id for {differing!r}")
        return tokens

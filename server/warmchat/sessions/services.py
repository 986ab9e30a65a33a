"""What all of a server's sessions share."""

import asyncio

from warmchat.assistants.registry import Assistants
from warmchat.documents.reader import DocumentReader
from warmchat.metrics import Metrics
from warmchat.serving.pool.registry import Loader, Models
from warmchat.sessions.erasure_watchers import ErasureWatchers
from warmchat.sessions.follow_ups import FollowUps
from warmchat.sessions.quota import Quota
from warmchat.sessions.session_kv import forget_kv
from warmchat.sessions.tasks import BackgroundTasks
from warmchat.sessions.tokenizer_caches import TokenizerCaches
from warmchat.sessions.written_calls import WrittenCalls
from warmchat.settings import Settings
from warmchat.store.interface import Erasure, SessionKey, Store, StoreUnavailable
from warmchat.store.journal import Journal
from warmchat.workers import Workers

FORGET_SECONDS = 60.0  # the longest that a deletion waits for the engine


class Services:
    """It exists before the model has loaded, because sessions can be listed, deleted and expired meanwhile."""

    def __init__(self, settings: Settings, store: Store, load: Loader) -> None:
        self.settings = settings
        self.store = store
        self.journal = Journal(store)
        self.quota = Quota(settings)
        self.workers = Workers()
        self.metrics = Metrics(settings.model)
        self.models = Models(settings, load, self.metrics, self.workers)
        self.assistants = Assistants(settings)
        self.tasks = BackgroundTasks()
        self.follow_ups = FollowUps(self.tasks)
        self.tokenizer_caches = TokenizerCaches()
        self.written_calls = WrittenCalls()
        self.documents = DocumentReader(settings, self.workers)
        self.erasure_watchers = ErasureWatchers()
        self.quarantine = asyncio.Lock()  # held while a turn that may have crashed a server runs in a batch by itself
        self.summarising = asyncio.Lock()  # held by the one summary that is being written in idle time
        self.stopping = False  # once set, this server takes over no more turns
        self._forgetting: dict[asyncio.Task[None], SessionKey] = {}

    def forget(self, key: SessionKey) -> None:
        """Start to drop all that is cached for a session. No request that starts later can use it."""
        # The first response of a chain has no session yet, so its text is in one of the owner's shared caches.
        self.forget_requests(key.owner)
        self._forgetting[task := self.tasks.spawn(forget_kv(key, self.models, self.settings.cache_dir))] = key
        task.add_done_callback(self._forgetting.pop)

    def forget_requests(self, owner: str) -> None:
        """Drop what is kept of an identity's text outside its sessions."""
        self.follow_ups.cancel(owner)
        for cache in (self.tokenizer_caches, self.written_calls, self.documents):
            cache.forget(owner)

    async def forgotten(self, key: SessionKey) -> None:
        """Wait for what `forget` has started."""
        await asyncio.gather(*(asyncio.shield(task) for task, each in self._forgetting.items() if each == key))

    async def finish_erasures(self, *erasures: Erasure) -> None:
        """Wait until the caches, the other servers and the store's own files have no copy of the removed text.

        The caller must not hold a session's lock, for which another server's erasure may be waiting.
        """
        caches = (asyncio.wait_for(self.forgotten(erasure.key), FORGET_SECONDS) for erasure in erasures)
        try:
            await asyncio.gather(self.store.scrub(erasures), *map(self.store.announce, erasures), *caches)
        except TimeoutError:
            raise StoreUnavailable(
                "the KV of removed text is still cached, as the model's step has not ended"
            ) from None

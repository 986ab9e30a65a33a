"""A runner for tests that must choose the tokens.

Its KV is the token ids themselves, kept in real pages. It reads the history back from those pages, so any mistake
in the cache changes what it says.
"""

import time
import zlib

import numpy as np

from warmchat.cache.paged import PagedCache
from warmchat.runners.interface import HostLogits

PAGE = 4
TOKEN_BYTES = 1024


def babble(tokens, choices=range(70, 90)):
    """A token that depends on every token before it."""
    return choices[zlib.crc32(np.array(tokens).tobytes()) % len(choices)]


class ScriptedRunner:
    name, device, precision = "scripted", "cpu", "float32"
    token_bytes, step_tokens, shared_step_tokens = TOKEN_BYTES, 32, 8

    def __init__(self, script=babble, vocabulary=260, delay=0.0):
        self.script, self.vocabulary, self.delay = script, vocabulary, delay
        self.batches = []  # each step's (start, token count) pairs

    def open_cache(self, memory):
        self._pool = np.full((memory // TOKEN_BYTES // PAGE, PAGE), -1)
        return PagedCache(len(self._pool), PAGE, self._copy_page)

    def regime(self, length):
        return 0

    def submit(self, batch):
        self.batches.append([(segment.start, len(segment.tokens)) for segment in batch])
        assert sum(len(segment.tokens) for segment in batch) <= self.step_tokens
        time.sleep(self.delay)
        for segment in batch:
            for position, token in enumerate(segment.tokens, segment.start):
                self._pool[segment.pages[position // PAGE], position % PAGE] = token
        rows = np.zeros((sum(segment.logits for segment in batch), self.vocabulary), np.float32)
        for row, segment in zip(rows, (segment for segment in batch if segment.logits), strict=True):
            row[self.script(self._pool[list(segment.pages)].ravel()[: segment.end].tolist())] = 40
        return HostLogits(rows)

    def close(self):
        pass

    def _copy_page(self, source, target):
        self._pool[target] = self._pool[source]

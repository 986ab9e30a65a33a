"""A runner for tests that must choose the tokens.

Its KV is the token ids themselves, kept in real pages. It reads the history back from those pages, so any mistake
in the cache changes its output.
"""

import time
import zlib

import numpy as np

from warmchat.cache.paged import PagedCache
from warmchat.runners.interface import HostOutput

PAGE = 4
TOKEN_BYTES = 1024


def babble(tokens, choices=range(70, 90)):
    """A token that depends on every token before it."""
    return choices[zlib.crc32(np.array(tokens).tobytes()) % len(choices)]


def cold(prompt, count):
    """The reply that `babble` gives with no cache at all."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(babble(tokens))
    return tokens[len(prompt) :]


class TokenPages:
    layout = "token ids"

    def __init__(self, pages, page_size=PAGE):
        self.pool = np.full((pages, page_size), -1)
        self.page_size, self.page_bytes = page_size, page_size * TOKEN_BYTES

    def copy(self, source, target):
        self.pool[target] = self.pool[source]

    def export(self, page, count):
        data = np.zeros(self.page_bytes, np.uint8)
        data.view(self.pool.dtype)[:count] = self.pool[page, :count]
        return data

    def load(self, page, data):
        self.pool[page] = data.view(self.pool.dtype)[: self.page_size]

    def host_bytes(self, page):
        return None


class ScriptedRunner:
    name, device, precision = "scripted", "cpu", "float32"
    token_bytes, state_bytes, step_tokens, shared_step_tokens = TOKEN_BYTES, 0, 32, 8

    def __init__(self, script=babble, vocabulary=260, delay=0.0):
        self.script, self.vocabulary, self.delay = script, vocabulary, delay
        self.batches = []  # each step's (start, token count) pairs

    def open_cache(self, memory):
        pages = TokenPages(memory // TOKEN_BYTES // PAGE)
        self._pool = pages.pool
        return PagedCache(len(self._pool), pages)

    def rope_variant(self, length):
        return 0

    def submit(self, batch):
        self.batches.append([(segment.start, len(segment.tokens)) for segment in batch])
        assert sum(len(segment.tokens) for segment in batch) <= self.step_tokens
        time.sleep(self.delay)
        for segment in batch:
            for position, token in enumerate(segment.tokens, segment.start):
                self._pool[segment.pages[position // PAGE], position % PAGE] = token
        wanted = [(segment, segment.end - back) for segment in batch for back in reversed(range(segment.logits))]
        rows = np.zeros((len(wanted), self.vocabulary), np.float32)
        for row, (segment, end) in zip(rows, wanted, strict=True):
            self.score(row, self._pool[list(segment.pages)].ravel()[:end].tolist())
        return HostOutput(rows)

    def score(self, row, tokens):
        row[self.script(tokens)] = 40

    def close(self):
        pass

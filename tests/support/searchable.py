"""A parrot server in a process of its own, which can be asked what marked text it has in memory and has prompted."""

import gc
import re
import sys
from array import array

import numpy as np
from starlette.responses import JSONResponse
from starlette.routing import Route
from websockets.frames import Frame

from tests.support.parrot import Parrot
from tests.support.tokenizers import bytes_only
from warmchat.app import build_app
from warmchat.serve import serve
from warmchat.settings import Settings

# In lower case, as a search folds its words.
MARK = re.compile(rb"zq([a-p]{8})")
LETTERS = "zqabcdefghijklmnop"
LETTER_OF_ID = dict(zip(bytes_only().encode(LETTERS).ids, LETTERS.encode(), strict=True))


def marks_in_text(data):
    """Each without its prefix, so that the result is no mark itself."""
    return {found.decode() for found in MARK.findall(data)}


def marks_in_ids(ids):
    return marks_in_text(bytes(LETTER_OF_ID.get(each, 0) for each in ids))


def marks_in_bytes(data):
    """As text, as token ids in binary of any width and alignment, and as token ids in JSON."""
    found = marks_in_text(data)
    letters = np.zeros(1 << 16, np.uint8)
    letters[list(LETTER_OF_ID)] = list(LETTER_OF_ID.values())
    for width in (1, 2, 4, 8):
        for start in range(min(width, len(data))):
            ids = np.frombuffer(data, f"<u{width}", (len(data) - start) // width, start)
            found |= marks_in_text(letters[np.minimum(ids, np.uint64(len(letters) - 1))].tobytes())
    lists = re.findall(rb"\[((?:\d{1,5}, ?)*\d{1,5})\]", data)  # a reply's ids are spread over its deltas
    return found | marks_in_ids(int(number) for numbers in lists for number in numbers.split(b","))


def marks_in_memory(ignored):
    gc.collect()
    unseen, seen, found = gc.get_objects(), {id(each) for each in ignored}, set()
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code.co_filename != __file__:
                unseen += frame.f_locals.values()
            frame = frame.f_back
    while unseen:
        if id(item := unseen.pop()) in seen:
            continue
        seen.add(id(item))
        kind = type(item)
        if kind is str:
            found |= marks_in_text(item.encode(errors="replace"))
        elif kind in (bytes, bytearray):
            found |= marks_in_bytes(item) if 10 <= len(item) < 1 << 16 else marks_in_text(item)
        elif kind is np.ndarray:
            found |= marks_in_ids(item.ravel().tolist()) if item.dtype.kind in "iu" else set()
        elif kind in (list, tuple, array) and item and all(type(each) is int for each in item):
            found |= marks_in_ids(item)
        elif kind is not Frame:  # a socket's parser holds the last frame that it read, until the next one or a pong
            # The tracked ones are listed already, but for the libraries' own, which are frozen.
            unseen += (each for each in gc.get_referents(item) if not gc.is_tracked(each))
    return found


def main(flags):
    parrot = Parrot(delay=0.001)

    async def memory(request):
        # The pool stands for the device's KV, whose free pages are not zeroed.
        return JSONResponse(sorted(marks_in_memory([parrot._pool, parrot.prompts])))

    async def prompts(request):
        """Those since the last call."""
        found = marks_in_text("".join(parrot.prompts).encode())
        parrot.prompts.clear()
        return JSONResponse(sorted(found))

    settings = Settings(kv_memory="16MB", disk_cache="64MB", **flags)
    app = build_app(settings, parrot.load)
    app.router.routes[:0] = [Route("/memory", memory), Route("/prompts", prompts)]
    serve(app, settings)


if __name__ == "__main__":
    main(dict(zip((flag[2:].replace("-", "_") for flag in sys.argv[2::2]), sys.argv[3::2], strict=True)))

"""Feeds seeded random input to a parser: `python -m tests.measure.fuzz frames|bodies|replies|files SECONDS`.

It prints each kind of failure once, with the input that caused it.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
import traceback
from contextlib import closing, suppress
from pathlib import Path

import msgpack
import numpy as np

from tests.measure.random_requests import FUNCTION, ROUTES, mangled_request
from tests.support.parrot import Parrot
from tests.support.replies import parsed
from tests.support.servers import running_server
from tests.support.wire import Wire
from warmchat.cache.disk.files import DiskPage, PageFiles
from warmchat.cache.prefix import page_digest
from warmchat.output.formats import known
from warmchat.output.parsers.reply import ReplyParser
from warmchat.protocol.codecs import JSON, MSGPACK, cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import parse_frame
from warmchat.protocol.tools import Tool
from warmchat.settings import Settings

FORMATS = [value for value in vars(known).values() if isinstance(value, type(known.HERMES))]
WORDS = [
    "look",
    "city",
    '"',
    "'",
    "{",
    "}",
    "[",
    "]",
    "(",
    ")",
    ",",
    ":",
    "=",
    "\\",
    "\\u",
    "d83e",
    " ",
    "\n",
    "7",
    "é",
]
WORDS += ['{"name": "look", "arguments": ', '{"city": "oslo"}', "True", "null", "1e999", "-", "<", ">"]


def damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw.randint(1, 4)):
        start = draw.randrange(len(data) + 1)
        data[start : start + draw.choice([0, 1, 1, 1, 8])] = draw.randbytes(draw.choice([0, 1, 1, 1]))
    return bytes(data)


def strings_in(value):
    if isinstance(value, str):
        return [value]
    parts = [getattr(value, name) for name in getattr(value, "__dataclass_fields__", ())]
    return [text for part in (value if isinstance(value, tuple) else parts) for text in strings_in(part)]


async def frames(draw, _server, note):
    frame, codec = {"type": "send", "turn": "t", **mangled_request(draw, "socket")}, draw.choice([JSON, MSGPACK])
    data = msgpack.packb(frame, unicode_errors="surrogatepass") if codec.binary else json.dumps(frame).encode()
    data = note(damaged(draw, data) if draw.random() < 0.5 else data)
    with suppress(Refusal):
        parse_frame(cleaned(codec.decode(data if codec.binary else data.decode(errors="replace"), 1000), 32))


async def bodies(draw, server, note):
    route = draw.choice(list(ROUTES))
    body = note((route, mangled_request(draw, route)))[1]
    if route != "socket":
        response = await server.http.post(route, content=json.dumps(body), timeout=60)
        assert response.status_code < 500, f"{route}: {response.text}"
        return
    wire = await Wire.open(server, str(draw.getrandbits(60)))
    await wire.send("send", turn="t", **body)
    while (frame := await wire.receive())["type"] not in ("error", "turn.done"):
        pass
    wire.drop()
    assert frame.get("code") != "internal", frame["message"]


async def replies(draw, _server, note):
    markup = draw.choice(FORMATS)
    text = note("".join(draw.choices(WORDS + 3 * strings_in(markup), k=draw.randint(1, 30))))
    size, is_complete = draw.randint(1, 5), draw.random() < 0.7
    whole, in_pieces = (
        parsed(ReplyParser(markup, [Tool.parse({"function": FUNCTION})], "leniently", "undecided"), pieces, is_complete)
        for pieces in ([text], [text[start : start + size] for start in range(0, len(text), size)])
    )
    assert whole == in_pieces, f"{markup.name}: the result depends on the chunks"


async def files(draw, server, note):
    size, digest = draw.choice([1, 16, 100]), page_digest(bytes(32), [1, 2])
    with closing(PageFiles(server.backend.settings.cache_dir, f"fuzz {size}", size)) as pages:
        page, data = DiskPage(bytes(32), [1, 2], digest, 0, name=pages.name_of(digest)), np.arange(size, dtype=np.uint8)
        pages.write(page, "s", data)
        path = pages.folder / "s" / page.name
        written = path.read_bytes()
        path.write_bytes(changed := note(damaged(draw, written)))
        read = pages.read(page, ["s"])
        if changed.startswith(written):
            assert read.tobytes() == data.tobytes(), "an intact file was misread"
        else:
            assert read is None, "a damaged file was accepted"
        assert all(pages.read(found, ["s"]) is None for found in pages.scan()), "a file opened without its text"


async def main(target, seconds):
    failures, inputs, count, deadline = set(), [], 0, time.monotonic() + float(seconds)
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(port=0, data_dir=Path(folder), cache_dir=Path(folder), kv_memory="16MB", context=2048)
        async with running_server(settings, Parrot()) as server:
            while time.monotonic() < deadline:
                count += 1
                try:
                    await TARGETS[target](random.Random(count), server, lambda given: inputs.append(given) or given)
                except Exception as error:
                    kind = traceback.extract_tb(error.__traceback__)[-1].line, str(error)[:60]
                    if kind not in failures:
                        failures.add(kind)
                        print(f"seed {count}: {error!r:.300} at {kind[0]}\n  {inputs!a:.1500}")
                inputs.clear()
    print(f"{target}: {count:,} inputs, {len(failures)} kinds of failure")


TARGETS = {target.__name__: target for target in (frames, bodies, replies, files)}

if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

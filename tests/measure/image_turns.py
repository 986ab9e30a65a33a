"""Times the first token after a new photo on running servers, which take turns.

python -m tests.measure.image_turns PHOTO NAME=URL ... [--rounds 3] [--size 1024x768]

Servers cut a photo into different numbers of tiles, so compare the time for each prompt token.
"""

import argparse
import secrets
import statistics
import time
from collections import defaultdict

import httpx
from PIL import Image

from tests.support.vision import saved, url_of


def turned(photo):
    """By a random angle, so that no server has any of its tiles cached."""
    return photo.rotate(secrets.randbelow(36000) / 100)


def ask(http, url, photo, detail="auto"):
    """The seconds that it takes, and the prompt's tokens."""
    image = {"type": "image_url", "image_url": {"url": url_of(saved(photo, "JPEG", quality=90)), "detail": detail}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]
    started = time.perf_counter()
    response = http.post(f"{url}/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
    return time.perf_counter() - started, response.raise_for_status().json()["usage"]["prompt_tokens"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo")
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", default="1024x768")
    arguments = parser.parse_args()
    servers, results = dict(each.split("=", 1) for each in arguments.servers), defaultdict(list)
    photo = Image.open(arguments.photo).convert("RGB").resize(tuple(map(int, arguments.size.split("x"))))
    with httpx.Client(timeout=600, trust_env=False) as http:
        for url in servers.values():  # this loads the tower; a strip has the fewest tiles
            ask(http, url, turned(photo.crop((0, 0, photo.width, 64))), "low")
        for _ in range(arguments.rounds):
            unseen = turned(photo)
            for name, url in servers.items():
                results[name].append(ask(http, url, unseen))
    print("server | prompt tokens | first token | for each token")
    for name, rounds in results.items():
        seconds, tokens = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name} | {tokens:.0f} | {seconds:.2f} s | {1000 * seconds / tokens:.2f} ms")


if __name__ == "__main__":
    main()

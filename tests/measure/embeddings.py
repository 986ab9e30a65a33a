"""Times `/v1/embeddings` on running servers, which take turns, and compares their vectors with sentence-transformers'.

python -m tests.measure.embeddings NAME=URL ... [--model MODEL] [--rounds 7]
"""

import argparse
import base64
import random
import re
import statistics
import time
from collections import defaultdict

import httpx
import numpy as np

from tests.support.servers import REPOSITORY

PASSAGES, QUERIES = 64, 20


def workloads(seed):
    """Each is a list of requests. The passages have 30 to 120 words of the manual, and no round repeats another's."""
    text = " ".join(path.read_text() for path in sorted(REPOSITORY.glob("docs/*.md")))
    words, chance = re.findall(r"(?<= )[A-Za-z]+[.,]?(?= )", text), random.Random(seed)

    def take(fewest, most):
        start = chance.randrange(len(words) - most)
        return " ".join(words[start : start + chance.randint(fewest, most)])

    passages, queries = [take(30, 120) for _ in range(PASSAGES)], [take(4, 10) for _ in range(QUERIES)]
    return {
        "passages as floats": [{"input": passages, "encoding_format": "float"}],
        "passages as base64": [{"input": passages, "encoding_format": "base64"}],
        "one query": [{"input": [each], "encoding_format": "float"} for each in queries],
    }


def vectors_of(response):
    entries = (each["embedding"] for each in response.raise_for_status().json()["data"])
    return [np.frombuffer(base64.b64decode(each), "<f4") if isinstance(each, str) else each for each in entries]


def least_cosine(vectors, expected):
    texts = sorted(vectors)
    ours, theirs = (np.array([each[text] for text in texts]) for each in (vectors, expected))
    return ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    servers = dict(each.split("=", 1) for each in arguments.servers)
    seconds, vectors = defaultdict(lambda: defaultdict(list)), defaultdict(dict)
    with httpx.Client(timeout=300, trust_env=False) as http:
        for number in range(arguments.rounds + 1):  # the first one loads the models
            loads = workloads(number)
            for name, url in servers.items():
                time.sleep(0.1)  # for the previous server's threads to stop spinning
                for load, body in ((load, body) for load, bodies in loads.items() for body in bodies):
                    started = time.perf_counter()
                    response = http.post(f"{url}/v1/embeddings", json=body | {"model": arguments.model})
                    if number:
                        seconds[name][load].append(time.perf_counter() - started)
                    else:
                        vectors[name] |= dict(zip(body["input"], vectors_of(response), strict=True))
                    response.raise_for_status()

    from sentence_transformers import SentenceTransformer  # only now, as its threads would disturb the servers

    texts = list(vectors[name])
    expected = dict(zip(texts, SentenceTransformer(arguments.model, device="cpu").encode(texts), strict=True))
    print("server", *loads, "least cosine", sep=" | ")
    for name in servers:
        medians = (f"{1000 * statistics.median(each):.1f} ms" for each in seconds[name].values())
        print(name, *medians, f"{least_cosine(vectors[name], expected):.5f}", sep=" | ")


if __name__ == "__main__":
    main()

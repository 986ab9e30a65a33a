"""A scripted chat model, with one token for each byte. Run as a module, it is a server that starts quickly.

To `say X` it replies X. To anything else it babbles until its token limit. `raise` fails its forward pass, and
`die` kills the process.
"""

import dataclasses
import os
import signal
import sys
import time

import numpy as np

from tests.support.scripted import ScriptedRunner, babble
from tests.support.tokenizers import CHATML, bytes_only, for_transformers
from warmchat.app import build_app
from warmchat.engine.costs import TokenCost
from warmchat.prompt.multimodal.images import ImageEncoder
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template.render import Template
from warmchat.runners.hf.vision.family import TileLayout
from warmchat.serve import serve
from warmchat.serving.load.assembly import assemble
from warmchat.settings import Settings

PARTS = CHATML.replace(
    "{{ m.content }}", "{% for part in m.content %}{{ part.text if part.type == 'text' else '<s>' }}{% endfor %}"
)


class BlankVision:
    """A vision tower that turns any image into two zero embeddings. Its placeholder token is `<s>`."""

    marker = image_token = "<s>"
    around_marker, other_tokens, needs, closing, identity = ("", ""), (), (), "", ""

    @property
    def family(self):
        return self

    def fewest_tokens(self, *, low_detail):
        return 2

    def tiles(self, width, height, *, low_detail):
        return [TileLayout("", 2)]

    def cut(self, image, *, low_detail):
        return [None]

    def embed(self, tile):
        return np.zeros((2, 1), np.float32)

    def close(self):
        pass


class Parrot(ScriptedRunner):
    def __init__(self, delay=0.0):
        self._tokenizer = bytes_only()
        super().__init__(self._next_token, self._tokenizer.get_vocab_size(), delay)
        self._start, self._end = map(self._tokenizer.token_to_id, ("<|im_start|>", "<|im_end|>"))
        self._letters = self._tokenizer.encode("abcdefghijklmnopqrstuvwxyz ").ids
        self.prompts = []  # as text, one for each reply begun
        self.fingerprint = "parrot"
        self.token_cost = 1.0  # it speculates only if this is lowered
        self.pause_at = None  # the engine stands still at this length of reply, until it is changed
        self.paused = False
        self.takes_images = False  # whether it takes images

    def _next_token(self, tokens):
        starts = [index for index, token in enumerate(tokens) if token == self._start]
        if len(starts) < 2 or (generated := len(tokens) - starts[-1] - 1 - len("assistant\n")) < 0:
            return 0  # a prompt position that is being scored
        if not generated:
            self.prompts.append(self._tokenizer.decode(tokens, skip_special_tokens=False))
        while generated == self.pause_at:
            self.paused = True
            time.sleep(0.005)
        self.paused = False
        request = self._tokenizer.decode(tokens[starts[-2] : starts[-1]]).partition("\n")[2][:-1]
        if request == "raise" and generated == 3:
            raise RuntimeError("scripted failure")
        if request == "die" and not generated:
            os.kill(os.getpid(), signal.SIGKILL)
        if (reply := self.reply_to(request)) is not None:
            return [*self._tokenizer.encode(reply).ids, *[self._end] * (generated + 1)][generated]
        return babble(tokens, self._letters)

    def reply_to(self, request):
        return request[4:] if request.startswith("say ") else None

    def load(self, settings, progress, share=None):
        tokenizer = for_transformers(bytes_only(), PARTS if self.takes_images else CHATML)
        template = Template(tokenizer, settings.chat_template)
        context = settings.context or 4096
        multimodal = MultimodalInputs(
            ImageEncoder(BlankVision(), tokenizer, self.vocabulary, settings.max_image_pixels)
            if self.takes_images
            else None
        )
        model = assemble(
            settings, tokenizer, template, self, context, self.fingerprint, {"do_sample": False}, None, multimodal
        )
        return dataclasses.replace(model, token_cost=TokenCost(costs=(1.0, 1.0 + self.token_cost)))


def serve_from_arguments(load):
    flags = dict(zip((flag[2:].replace("-", "_") for flag in sys.argv[2::2]), sys.argv[3::2], strict=True))
    settings = Settings(**{"kv_memory": "16MB", "disk_cache": 0, **flags})
    serve(build_app(settings, load), settings)


if __name__ == "__main__":
    serve_from_arguments(Parrot(delay=0.002).load)

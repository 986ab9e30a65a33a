"""A scripted model that reasons until its block is closed for it. Run as a module, it is a server.

To `think` it babbles without end. To `trail` it writes its end token inside the block, and to `sulk` it does so again
once the block is closed. Otherwise it then answers with `ANSWER`.
"""

from tests.support.parrot import Parrot, serve_from_arguments
from tests.support.scripted import babble
from warmchat.output.formats.known import HERMES

ANSWER, SHORT_THOUGHT = '{"answer": "Forty-two, and some more words to read."}', "Hm, é"
HEADER = "<|im_start|>assistant\n"


class Thinker(Parrot):
    def __init__(self, delay=0.0, format=HERMES, thought=None):
        """`thought` is repeated in place of babble."""
        super().__init__(delay)
        self._format, self._thought = format, thought and self._tokenizer.encode(thought).ids

    def _next_token(self, tokens):
        usual = super()._next_token(tokens)
        earlier, found, reply = self._tokenizer.decode(tokens, skip_special_tokens=False).rpartition(HEADER)
        request = earlier.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        if not found or request not in ("think", "trail", "sulk"):
            return usual
        format, start = self._format, len(tokens) - tokens[::-1].index(self._start) + len("assistant\n")
        if (closing := format.reasoning[1] + format.after_reasoning) in reply:
            answer = "" if request == "sulk" else format.content[0] + ANSWER
            return self._token_of(answer, len(reply.partition(closing)[2].encode()))
        opening, count = format.reasoning[0], len(tokens) - start
        if request != "think" or count < len(opening):
            return self._token_of(opening + SHORT_THOUGHT, count)
        if self._thought:
            return self._thought[(count - len(opening)) % len(self._thought)]
        return babble(tokens, self._letters)

    def _token_of(self, text, index):
        return [*self._tokenizer.encode(text).ids[index:], self._end][0]


if __name__ == "__main__":
    serve_from_arguments(Thinker(delay=0.002).load)

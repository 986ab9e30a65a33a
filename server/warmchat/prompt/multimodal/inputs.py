"""Puts images and soft prompts into a prompt, as placeholders for their embeddings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from warmchat.engine.placeholders import Placeholder
from warmchat.prompt.multimodal.images import BadImage, ImageEncoder, PromptImage
from warmchat.prompt.multimodal.soft_prompts import read_soft_table
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.messages import ImageUrl, Message, images_in
from warmchat.protocol.model import suggestion
from warmchat.protocol.soft_table import SoftTable


class UnreadableImage(Refusal):
    def __init__(self, image: ImageUrl, cause: str, field_name: str) -> None:
        super().__init__("invalid", f"{field_name}: {cause}", field=field_name)
        self.image, self.cause = image, cause


@contextmanager
def _reading(image: ImageUrl, field_name: str = "messages") -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise UnreadableImage(image, str(error), field_name) from None


def _images_of(messages: Sequence[Message]) -> list[ImageUrl]:
    return [image for message in messages for image in images_in(message["content"])]


@dataclass(frozen=True)
class MultimodalInputs:
    image_encoder: ImageEncoder | None = None
    soft_prompts: Mapping[str, Mapping[int, Placeholder]] = field(default_factory=dict)
    embedding_width: int = 0
    why_no_images: str = ""  # for a model that was made to take them

    def soft_prompt(self, given: str | SoftTable | None) -> Mapping[int, Placeholder]:
        if isinstance(given, dict):
            return read_soft_table(given, self.embedding_width)
        if given and given not in self.soft_prompts:
            reason = f"the model has no soft prompt {given!r} (--soft-prompt){suggestion(given, self.soft_prompts)}"
            raise bad_option("invalid", "soft_prompt", reason)
        return self.soft_prompts[given] if given else {}

    def encoder_for(self, field_name: str) -> ImageEncoder:
        if not self.image_encoder:
            cause = self.why_no_images and f" here, as {self.why_no_images}"
            raise Refusal("unsupported", f"{field_name}: this model takes no images{cause}", field=field_name)
        return self.image_encoder

    def check(self, image: ImageUrl, tokenizer_cache: TokenizerCache, field_name: str) -> None:
        """Decode an image, unless the last prompt has done so, and keep nothing."""
        encoder = self.encoder_for(field_name)
        if (image["url"], "detail" in image) not in tokenizer_cache.images:
            with _reading(image, field_name):
                encoder.check(image["url"])

    def fewest_tokens(self, messages: Sequence[Message]) -> int:
        """What their images take at least. Nothing is read."""
        if not self.image_encoder:
            return 0
        return sum(self.image_encoder.fewest_tokens(low_detail="detail" in image) for image in _images_of(messages))

    def count_tokens(self, message: Message) -> int:
        """What its images take. Only their headers are read."""
        count = 0
        for image in _images_of([message]) if self.image_encoder else ():
            with _reading(image):
                count += self.encoder_for("messages").count_tokens(image["url"], low_detail="detail" in image)
        return count

    def open_all(self, messages: Sequence[Message], tokenizer_cache: TokenizerCache) -> list[PromptImage]:
        """Open their images, or find them in the cache."""
        opened = []
        for image in _images_of(messages) if self.image_encoder else ():
            url, low_detail = key = image["url"], "detail" in image
            with _reading(image):
                cached = tokenizer_cache.images.get(key) or tokenizer_cache.previous_images.get(key)
                opened.append(cached or self.encoder_for("messages").open(url, low_detail=low_detail))
            tokenizer_cache.images[key] = opened[-1]
        return opened

    def expand(self, rendered: str, images: Sequence[PromptImage]) -> str:
        """Replace each image marker that the template wrote with that image's text."""
        if not (self.image_encoder and images):
            return rendered
        first, *rest = rendered.split(self.image_encoder.marker)
        if len(rest) != len(images):
            raise Refusal("unsupported", "messages: the chat template leaves out an image", field="messages")
        return first + "".join(opened.text + text for opened, text in zip(images, rest, strict=True))

    def with_placeholder_ids(self, tokens: list[int], images: Sequence[PromptImage]) -> list[int]:
        """Replace each image token with its placeholder id, so that the prefix cache tells images apart."""
        if not (self.image_encoder and images):
            return tokens
        ids = (each for opened in images for each in opened.ids)
        return [next(ids) if token == self.image_encoder.marker_id else token for token in tokens]

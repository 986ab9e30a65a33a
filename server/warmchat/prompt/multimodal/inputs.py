"""Puts images and soft prompts into a prompt, as placeholders for their embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from warmchat.engine.placeholders import Placeholder
from warmchat.prompt.multimodal.images import BadImage, ImageEncoder, PromptImage
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.messages import ImageUrl, Message, images_in
from warmchat.protocol.model import suggestion


@dataclass(frozen=True)
class MultimodalInputs:
    image_encoder: ImageEncoder | None = None
    soft_prompts: Mapping[str, Mapping[int, Placeholder]] = field(default_factory=dict)

    def soft_prompt(self, name: str | None) -> Mapping[int, Placeholder]:
        if name and name not in self.soft_prompts:
            reason = f"the server has no soft prompt {name!r} (--soft-prompt){suggestion(name, self.soft_prompts)}"
            raise bad_option("invalid", "soft_prompt", reason)
        return self.soft_prompts[name] if name else {}

    def open(self, image: ImageUrl, tokenizer_cache: TokenizerCache, field_name: str = "messages") -> PromptImage:
        """Open an image, or find it in the cache. A refusal names `field_name`."""
        if not self.image_encoder:
            raise Refusal("unsupported", f"{field_name}: this model takes no images", field=field_name)
        url, small = key = image["url"], "detail" in image
        try:
            cached = tokenizer_cache.images.get(key) or tokenizer_cache.previous_images.get(key)
            opened: PromptImage = cached or self.image_encoder.open(url, small=small)
        except BadImage as error:
            raise Refusal("invalid", f"{field_name}: {error}", field=field_name) from None
        tokenizer_cache.images[key] = opened
        return opened

    def open_all(self, messages: Sequence[Message], tokenizer_cache: TokenizerCache) -> list[PromptImage]:
        if not self.image_encoder:
            return []
        return [self.open(image, tokenizer_cache) for message in messages for image in images_in(message["content"])]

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
        ids = (placeholder_id for opened in images for placeholder_id in opened.placeholders)
        return [next(ids) if token == self.image_encoder.token else token for token in tokens]

"""Puts images and soft prompts into a prompt, as stand-ins for their embeddings."""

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

    def open(self, image: ImageUrl, tokenizer_cache: TokenizerCache, place: str = "messages") -> PromptImage:
        """`place` is the field that a refusal names."""
        if not self.image_encoder:
            raise Refusal("unsupported", f"{place}: this model takes no images", field=place)
        url, small = key = image["url"], "detail" in image
        try:
            known = tokenizer_cache.pictures.get(key) or tokenizer_cache.previous_images.get(key)
            picture: PromptImage = known or self.image_encoder.open(url, small=small)
        except BadImage as error:
            raise Refusal("invalid", f"{place}: {error}", field=place) from None
        tokenizer_cache.pictures[key] = picture
        return picture

    def of(self, messages: Sequence[Message], tokenizer_cache: TokenizerCache) -> list[PromptImage]:
        images = (
            [image for message in messages for image in images_in(message["content"])] if self.image_encoder else []
        )
        return [self.open(image, tokenizer_cache) for image in images]

    def expand(self, rendered: str, pictures: Sequence[PromptImage]) -> str:
        if not (self.image_encoder and pictures):
            return rendered
        first, *rest = rendered.split(self.image_encoder.marker)
        if len(rest) != len(pictures):
            raise Refusal("unsupported", "messages: the chat template leaves out an image", field="messages")
        return first + "".join(picture.text + text for picture, text in zip(pictures, rest, strict=True))

    def with_placeholder_ids(self, tokens: list[int], pictures: Sequence[PromptImage]) -> list[int]:
        if not (self.image_encoder and pictures):
            return tokens
        ids = (own for picture in pictures for own in picture.placeholders)
        return [next(ids) if token == self.image_encoder.token else token for token in tokens]

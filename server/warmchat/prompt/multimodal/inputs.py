"""Puts images and soft prompts into a prompt, as stand-ins for their embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from warmchat.engine.placeholders import Placeholder
from warmchat.prompt.multimodal.images import BadImage, Picture, Pictures
from warmchat.prompt.tokenizer import Memo
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.messages import ImageUrl, Message, images_in
from warmchat.protocol.model import suggestion


@dataclass(frozen=True)
class MultimodalInputs:
    pictures: Pictures | None = None
    soft_prompts: Mapping[str, Mapping[int, Placeholder]] = field(default_factory=dict)

    def soft_prompt(self, name: str | None) -> Mapping[int, Placeholder]:
        if name and name not in self.soft_prompts:
            reason = f"the server has no soft prompt {name!r} (--soft-prompt){suggestion(name, self.soft_prompts)}"
            raise bad_option("invalid", "soft_prompt", reason)
        return self.soft_prompts[name] if name else {}

    def open(self, image: ImageUrl, memo: Memo, place: str = "messages") -> Picture:
        """`place` is the field that a refusal names."""
        if not self.pictures:
            raise Refusal("unsupported", f"{place}: this model takes no images", field=place)
        url, small = key = image["url"], "detail" in image
        try:
            known = memo.pictures.get(key) or memo.previous_pictures.get(key)
            picture: Picture = known or self.pictures.open(url, small=small)
        except BadImage as error:
            raise Refusal("invalid", f"{place}: {error}", field=place) from None
        memo.pictures[key] = picture
        return picture

    def of(self, messages: Sequence[Message], memo: Memo) -> list[Picture]:
        images = [image for message in messages for image in images_in(message["content"])] if self.pictures else []
        return [self.open(image, memo) for image in images]

    def expand(self, rendered: str, pictures: Sequence[Picture]) -> str:
        if not (self.pictures and pictures):
            return rendered
        first, *rest = rendered.split(self.pictures.marker)
        if len(rest) != len(pictures):
            raise Refusal("unsupported", "messages: the chat template leaves out an image", field="messages")
        return first + "".join(picture.text + text for picture, text in zip(pictures, rest, strict=True))

    def stand_in(self, tokens: list[int], pictures: Sequence[Picture]) -> list[int]:
        if not (self.pictures and pictures):
            return tokens
        ids = (own for picture in pictures for own in picture.placeholders)
        return [next(ids) if token == self.pictures.token else token for token in tokens]

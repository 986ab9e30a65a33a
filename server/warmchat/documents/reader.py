"""Reads the text of files, and puts it in place of the file parts of messages."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from warmchat.data_urls import BadData, base64_bytes, data_url_bytes
from warmchat.documents.pdf import is_pdf, pdf_text
from warmchat.documents.text import BadDocument, decoded, marked
from warmchat.owner_cache import OwnerCache
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import File, has_files
from warmchat.settings import Settings
from warmchat.workers import Workers

PDF_PROCESSES = 2  # at once, and one for each identity
CACHED_CHARACTERS = 32 << 20

NamedMessage = tuple[str, dict[str, Any]]  # with the name of its content's field


def _opened(file: File) -> str | tuple[bytes, bytes]:
    """A text file's text, or a PDF's digest and bytes."""
    data = file["file_data"]
    try:
        content = data_url_bytes(data) if data[:5].lower() == "data:" else base64_bytes(data)
    except BadData as error:
        raise BadDocument(f"{error}: send a data URL, such as data:application/pdf;base64,JVBER...") from None
    return (hashlib.sha256(content).digest(), content) if is_pdf(content) else decoded(content)


class DocumentReader:
    """Use it on the event loop. It remembers what each PDF gave, as a client may send one with every request."""

    def __init__(self, settings: Settings, workers: Workers) -> None:
        self._settings, self._workers = settings, workers
        self._pdf_workers = Workers(PDF_PROCESSES, per_owner=1)  # so that slow files hold up nothing but other files
        self._outcomes: OwnerCache[str | BadDocument] = OwnerCache(CACHED_CHARACTERS, lambda each: len(str(each)))

    async def read_files(self, owner: str, messages: Sequence[NamedMessage]) -> None:
        """Give each message that has files a new content. Raises `Refusal`.

        An unreadable file that a reply follows becomes a notice, or it would fail every later turn of the conversation.
        """
        answered = max((index for index, (_, each) in enumerate(messages) if each["role"] == "assistant"), default=0)
        room = self._settings.max_frame
        for index, (place, message) in enumerate(messages):
            if not has_files(message["content"]):
                continue
            parts: list[dict[str, Any]] = []
            for number, part in enumerate(message["content"]):
                if part["type"] != "file":
                    parts.append(part)
                    continue
                field = f"{place}.{number}"
                text = await self._marked_text(owner, part["file"], field, is_answered=index < answered)
                if (room := room - len(text)) < 0:
                    reason = f"the files' text is over {self._settings.max_frame} characters (--max-frame): send less"
                    raise Refusal("invalid", f"{field}: {reason}", field=field)
                if parts and not parts[-1].get("text", "\n").endswith("\n"):
                    parts.append({"type": "text", "text": "\n\n"})
                parts.append({"type": "text", "text": text})
            message["content"] = parts

    async def text_of(self, owner: str, content: bytes) -> str:
        """The text of a file that is in no message yet, and so is not remembered. Raises `BadDocument`."""
        if is_pdf(content):
            return await self._pdf_workers.run(owner, partial(pdf_text, content, self._settings))
        if len(content) > (limit := self._settings.max_frame):
            raise BadDocument(f"it is not a PDF, and is over {limit} bytes (--max-frame): split it")
        return await self._workers.run_if_large(owner, content, partial(decoded, content))

    def forget(self, owner: str) -> None:
        self._outcomes.forget(owner)

    async def _marked_text(self, owner: str, file: File, field: str, *, is_answered: bool) -> str:
        name = file.get("filename", "")
        try:
            opened = await self._workers.run_if_large(owner, file, partial(_opened, file))
            text = opened if isinstance(opened, str) else await self._pdf(owner, *opened, retries=not is_answered)
        except BadDocument as error:
            if not is_answered:
                raise Refusal(
                    "invalid", f"{field}: cannot read {repr(name) if name else 'the file'}, as {error}", field=field
                ) from None
            text = f"[The file could not be read, as {error}.]"
        return marked(text, name=name)

    async def _pdf(self, owner: str, digest: bytes, content: bytes, *, retries: bool) -> str:
        """It `retries` a file that has failed, which may have been for want of time on a busy machine."""

        def known() -> str | BadDocument | None:
            outcome = self._outcomes.get(owner, digest)
            return None if retries and isinstance(outcome, BadDocument) else outcome

        def read() -> str | BadDocument:
            if not (outcome := known()):  # an earlier request may have read it while this one waited
                try:
                    outcome = pdf_text(content, self._settings)
                except BadDocument as error:
                    outcome = BadDocument(str(error))  # without the traceback, which holds the file
                self._outcomes.put(owner, digest, outcome)
            return outcome

        outcome = known() or await self._pdf_workers.run(owner, read)
        if isinstance(outcome, BadDocument):
            raise BadDocument(str(outcome))
        return outcome

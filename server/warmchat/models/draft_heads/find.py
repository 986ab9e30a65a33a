"""Finds the draft head that comes with a model, or opens the one that the user has named."""

from pathlib import Path

from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.draft_heads import assistant, mtp
from warmchat.models.draft_heads.weights import HeadWeights
from warmchat.models.files.fingerprint import fingerprint_files
from warmchat.models.files.gguf import GgufContainer, is_draft_head
from warmchat.models.files.gguf_names import draft_head_for, part_names
from warmchat.models.files.hub import fetch_sibling, sibling_names
from warmchat.models.files.locate import find_checkpoint
from warmchat.models.progress import Progress
from warmchat.models.spec.families import quirks_of
from warmchat.models.weights.gguf.file import GgufFile, open_gguf, reading
from warmchat.models.weights.gguf.header import is_gguf

ASSISTANT_SUFFIX, ASSISTANT_OWNER = "-assistant", "google/"


def own_head(target: Checkpoint, progress: Progress) -> HeadWeights | None:
    """The head that is in the model's files, or is published beside them. It may download it."""
    kind = quirks_of(target.config.model_type).draft_head
    name, container = f"the multi-token prediction layer of {target.name}", target.container
    if kind and isinstance(container, GgufContainer):
        with reading(name):
            inside = mtp.mtp_in_gguf(name, container.file, target.fingerprint, target) if kind == "mtp" else None
        path = container.file.paths[0]
        if inside or not (sibling := draft_head_for(path.name, sibling_names(path))):
            return inside
        return _in_gguf(Path(sibling).name, open_gguf([fetch_sibling(path, sibling, progress)]), target)
    if kind == "mtp":
        return mtp.mtp_in_folder(name, target.folder, target)
    if kind == "assistant" and (source := _assistant_source(target)):
        return head_in_checkpoint(find_checkpoint(source, progress, cache_dir=target.cache_dir), target)
    return None


def head_in_file(name: str, target: Checkpoint) -> HeadWeights | None:
    """None unless `name` is a GGUF file that holds only a head."""
    path = Path(name).expanduser()
    is_whole_gguf = path.is_file() and is_gguf(path) and len(part_names(path.name)) == 1
    return _in_gguf(name, file, target) if is_whole_gguf and is_draft_head(file := open_gguf([path])) else None


def is_head(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.whole_config.model_type in assistant.MODEL_TYPES)


def head_in_checkpoint(checkpoint: Checkpoint, target: Checkpoint) -> HeadWeights:
    _check_kind(checkpoint.name, "assistant" if is_head(checkpoint) else None, target)
    with reading(checkpoint.name):
        return assistant.assistant_in_folder(checkpoint, target)


def _assistant_source(target: Checkpoint) -> str | None:
    """A folder beside the model's. The Hub is asked only about Google's own models, which are known to have one."""
    if (beside := Path(f"{target.folder}{ASSISTANT_SUFFIX}")).is_dir():
        return str(beside)
    is_published = target.name.startswith(ASSISTANT_OWNER) and target.name.lower().endswith("-it")
    return target.name + ASSISTANT_SUFFIX if is_published else None


def _in_gguf(name: str, file: GgufFile, target: Checkpoint) -> HeadWeights:
    fingerprint = fingerprint_files(list(file.paths), target.cache_dir)
    is_assistant = file.architecture == assistant.ARCHITECTURE
    _check_kind(name, "assistant" if is_assistant else "mtp" if file.get("nextn_predict_layers") else None, target)
    with reading(name):
        head = (assistant.assistant_in_gguf if is_assistant else mtp.mtp_in_gguf)(name, file, fingerprint, target)
        if not head:
            raise ValueError("it lacks the tensors of its last block")
    return head


def _check_kind(name: str, kind: str | None, target: Checkpoint) -> None:
    if not kind:
        raise StartupError(f"{name} is neither a multi-token prediction layer nor Gemma 4's assistant")
    if kind != quirks_of(target.config.model_type).draft_head:
        raise StartupError(f"{name} is a draft head for another family than that of {target.name}")

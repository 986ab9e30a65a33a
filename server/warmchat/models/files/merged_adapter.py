"""Finds an adapter that was left beside weights that already include it, where it would be applied twice."""

from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files
from warmchat.models.weights.lora_reader import LoraReader

OWN_FOLDER = "."  # as the adapter's base, it says that the weights beside the adapter lack it


def check_not_merged_yet(checkpoint: Checkpoint) -> None:
    if checkpoint.separate_adapter or not isinstance(reader := checkpoint.reader, LoraReader):
        return
    base = files.read_json(checkpoint.folder / files.ADAPTER_CONFIG).get("base_model_name_or_path")
    if base != OWN_FOLDER and reader.included_share() > 0.5:
        raise StartupError(
            f"the weights of {checkpoint.name} seem to include the adapter beside them, which would be applied twice: "
            f"remove {files.ADAPTER_CONFIG} and {files.ADAPTER_WEIGHTS}, "
            f'or if they do not, set its base_model_name_or_path to "{OWN_FOLDER}"'
        )

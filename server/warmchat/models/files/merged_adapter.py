"""Finds an adapter that was left beside weights that already include it, where it would be applied twice."""

from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files

OWN_FOLDER = "."  # as the adapter's base, it says that the weights beside the adapter lack it


def check_not_merged_yet(checkpoint: Checkpoint) -> None:
    if checkpoint.separate_adapter or not checkpoint.lora:
        return
    base = files.read_json(checkpoint.folder / files.ADAPTER_CONFIG).get("base_model_name_or_path")
    if base != OWN_FOLDER and included_share(checkpoint) > 0.5:
        raise StartupError(
            f"the weights of {checkpoint.name} seem to include the adapter beside them, which would be applied twice: "
            f"remove {files.ADAPTER_CONFIG} and {files.ADAPTER_WEIGHTS}, "
            f'or if they do not, set its base_model_name_or_path to "{OWN_FOLDER}"'
        )


def included_share(checkpoint: Checkpoint) -> float:
    """The projection of the stored weights on the adapter's low-rank update, as a share of that update.

    An update is nearly orthogonal to the weights that it was trained on. So this is near 0, or near 1 after a merge.
    One matrix is too noisy to tell, so all are read.
    """
    patches = checkpoint.lora.patches if checkpoint.lora else {}
    updates = [(name, each.factors) for name, each in patches.items() if each.factors and each.replacement is None]
    overlap = size = 0.0
    for name, (left, right) in updates:
        overlap += float((left.T @ checkpoint.base_tensor(name).float() * right).sum())
        size += float((left.T @ left * (right @ right.T)).sum())
    return overlap / size if size else 0.0

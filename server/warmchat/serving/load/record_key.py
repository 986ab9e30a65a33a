"""A digest of all that could change what a load finds out about a model. It opens none of the model's files."""

import xxhash

from warmchat.errors import StartupError
from warmchat.models.files.versions import code_digest, files_digest, model_files
from warmchat.runners.cpu.kernels.target import HOST
from warmchat.runners.threads import default_threads
from warmchat.serving.pool.budget import Share, may_open
from warmchat.settings import Settings

FLAGS = ("model", "revision", "precision", "kv_precision", "draft_model", "image_tokens")


def record_key(settings: Settings, share: Share | None = None) -> str | None:
    """None unless the model is all on this machine, and its files have not just been written."""
    try:
        files = files_digest(model_files(settings.model, settings.revision, may_open(share)))
    except StartupError:
        return None
    flags = [getattr(settings, name) for name in FLAGS]
    machine = HOST, settings.threads or default_threads()
    return files and xxhash.xxh3_128_hexdigest(repr((flags, machine, files, code_digest())).encode())

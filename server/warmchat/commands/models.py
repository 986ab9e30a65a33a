"""`warmchat models`: what is on disk, how it would run here, and what else is worth getting."""

from collections.abc import Iterator

from warmchat.commands.tables import print_table
from warmchat.errors import StartupError, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.locate import open_downloaded
from warmchat.models.files.on_disk import downloaded_names, size_on_disk
from warmchat.models.files.sentence_modules import is_embedding_model
from warmchat.models.memory import free_memory
from warmchat.models.memory_check import needed_bytes
from warmchat.runners.cpu.packed_copies import list_copies
from warmchat.runners.hf.sentence_encoder import encoder_bytes
from warmchat.runners.selection import plan_load, resolve_device
from warmchat.serving.load.loading import quieten_libraries
from warmchat.settings import DEFAULT_MODEL, Settings
from warmchat.sizes import format_size

SUGGESTIONS = (  # each with its download's size
    ("HuggingFaceTB/SmolLM3-3B", "5.7GB", "real conversations, with reasoning and tools"),
    ("ibm-granite/granite-4.0-350m", "672MB", "quick tool calls"),
    (DEFAULT_MODEL, "690MB", "a first try"),
    ("HuggingFaceTB/SmolVLM-256M-Instruct", "489MB", "images"),
    ("sentence-transformers/all-MiniLM-L6-v2", "87MB", "embeddings"),
)


def _runner_and_memory(checkpoint: Checkpoint, device: str, settings: Settings) -> tuple[str, int]:
    if is_embedding_model(checkpoint):
        return "embeddings", encoder_bytes(checkpoint)
    plan = plan_load(checkpoint, device, settings.precision, ())
    runner = "fused" if plan.is_fused else "CUDA kernels" if plan.has_fused_layers else "transformers"
    return f"{runner}, {plan.label}", needed_bytes([plan])


def _rows(settings: Settings, device: str, free: int) -> Iterator[tuple[str, ...]]:
    packed = [copy.model for copy in list_copies(settings.cache_dir)]
    for name in dict.fromkeys([*downloaded_names(), *filter(None, packed)]):
        try:
            if not (checkpoint := open_downloaded(name)):
                yield name, "", "", "", "not all here: pull it"
            elif checkpoint.can_generate or is_embedding_model(checkpoint):
                runner, needed = _runner_and_memory(checkpoint, device, settings)
                fits = f"{'yes' if needed <= free else 'no'}, needs {format_size(needed)}"
                yield name, format_size(size_on_disk(checkpoint)), runner, "yes" if name in packed else "no", fits
        except StartupError as error:
            yield name, "", "", "", f"cannot run: {first_line(error)[:100]}"


def list_models(settings: Settings) -> None:
    quieten_libraries(settings)
    free = free_memory(device := resolve_device(settings.device))
    if rows := list(_rows(settings, device, free)):
        print_table(("MODEL", "SIZE", "RUNNER", "PACKED", f"FITS IN THE FREE {format_size(free)}"), rows)
    else:
        print("No model is on disk yet.")
    if missing := [each for each in SUGGESTIONS if each[0] not in {row[0] for row in rows}]:
        print("\nWorth getting, with warmchat pull or warmchat run:")
        print_table(("MODEL", "SIZE", "GOOD FOR"), missing)

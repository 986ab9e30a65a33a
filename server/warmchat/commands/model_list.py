"""`warmchat models`: how each model on disk would run here. On a CPU it needs torch only for what has changed."""

import os
import platform

from warmchat.commands.listed import NOT_ALL_HERE, Listed, recall, remember
from warmchat.commands.tables import print_table
from warmchat.errors import StartupError
from warmchat.models.files.on_disk import downloaded_names
from warmchat.models.files.versions import code_digest, files_digest, model_files
from warmchat.models.memory import free_host_memory
from warmchat.runners.cpu.packed_copies import list_copies
from warmchat.runners.cpu_only import is_surely_cpu
from warmchat.settings import DEFAULT_MODEL, Settings
from warmchat.sizes import format_size

SUGGESTIONS = (  # each with its download's size
    ("HuggingFaceTB/SmolLM3-3B", "5.7GB", "real conversations, with reasoning and tools"),
    ("ibm-granite/granite-4.0-350m", "672MB", "quick tool calls"),
    (DEFAULT_MODEL, "690MB", "a first try"),
    ("HuggingFaceTB/SmolVLM-256M-Instruct", "489MB", "images"),
    ("sentence-transformers/all-MiniLM-L6-v2", "87MB", "embeddings"),
)


def list_models(settings: Settings) -> None:
    packed = [copy.model for copy in list_copies(settings.cache_dir)]
    names = list(dict.fromkeys([*downloaded_names(), *filter(None, packed)]))
    lines, room = _remembered(names, settings) if is_surely_cpu(settings.device) else _worked_out(names, settings)
    rows = [
        (name, line.size, line.runner, line.runner and ("yes" if name in packed else "no"), line.note)
        for name in names
        if (line := lines[name]).note
    ]
    if rows:
        print_table(("MODEL", "SIZE", "RUNNER", "PACKED", f"FITS IN THE FREE {format_size(room)}"), rows)
    else:
        print("No model is on disk yet.")
    if missing := [each for each in SUGGESTIONS if each[0] not in {row[0] for row in rows}]:
        print("\nWorth getting, with warmchat pull or warmchat run:")
        print_table(("MODEL", "SIZE", "GOOD FOR"), missing)


def _remembered(names: list[str], settings: Settings) -> tuple[dict[str, Listed], int]:
    machine = code_digest(), platform.node(), platform.machine(), os.environ.get("NUMBA_CPU_FEATURES")
    known, room = recall(settings.cache_dir), free_host_memory()
    keys, lines = {}, {}
    for name in names:
        try:
            if not (paths := model_files(name)):
                lines[name] = Listed(note=NOT_ALL_HERE)
            elif files := files_digest(paths):
                keys[name] = key = ascii((name, files, settings.precision, machine))
                if key in known and known[key].holds_in(room):
                    lines[name] = known[key]
        except StartupError as error:
            lines[name] = Listed.refused(error)
    if unknown := [name for name in names if name not in lines]:
        lines |= _worked_out(unknown, settings)[0]
        remember(settings.cache_dir, {key: lines[name] for name, key in keys.items()})
    return lines, room


def _worked_out(names: list[str], settings: Settings) -> tuple[dict[str, Listed], int]:
    from warmchat.commands.models import listed_model
    from warmchat.serving.load.assembly import quieten_libraries
    from warmchat.serving.load.plan import find_room

    quieten_libraries(settings)
    room = find_room(settings)
    return {name: listed_model(name, settings, room) for name in names}, room.size

"""`warmchat pull`: does a model's slow first start ahead of time."""

import logging
from contextlib import closing

from rich.console import Console

from warmchat.errors import StartupError, first_line
from warmchat.logs import start_logging
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.on_disk import size_on_disk
from warmchat.models.files.sentence_modules import is_embedding_model
from warmchat.models.progress import Progress
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.progress_bar import progress_bar
from warmchat.runners.interface import Runner
from warmchat.serving.load.assembly import quieten_libraries
from warmchat.serving.load.cpu_fallback import on_gpu_or_cpu
from warmchat.serving.load.loading import find_model, load_model
from warmchat.serving.load.plan import check_fit, find_room, plan_models
from warmchat.settings import Settings
from warmchat.sizes import format_size

log = logging.getLogger(__name__)


def pull(settings: Settings) -> str:
    """Download the model, and pack and check it if it runs on the fused runner. Returns what was done."""
    console = Console(stderr=True)
    start_logging("text", console)
    quieten_libraries(settings)
    return on_gpu_or_cpu(lambda own, _: _pull(own, console), settings)[0]


def _pull(settings: Settings, console: Console) -> str:
    room = find_room(settings)

    def check(checkpoint: Checkpoint) -> None:
        if not is_embedding_model(checkpoint):
            check_fit(plan_models([checkpoint], settings, room))

    with progress_bar(console) as progress:
        checkpoint = find_model(settings, progress, room, None, check)
        load_tokenizer(checkpoint)
        done = f"{checkpoint.name} is downloaded ({format_size(size_on_disk(checkpoint))})"
        if is_embedding_model(checkpoint):
            return done
        (choice,) = plan_models([checkpoint], settings, find_room(settings)).choices
        if not choice.is_fused:
            return done
        runner = _load_once(settings, progress)
    return f"{done}, and packed at {runner.precision}" if runner.name == "fused" else done


def _load_once(settings: Settings, progress: Progress) -> Runner:
    """Load the model and its draft model as a server would, so that their records are written. Returns it closed."""
    # The record depends on neither flag. The model may lack a template, and a server may be using the KV files.
    model = load_model(settings.model_copy(update={"chat_template": "plain", "disk_cache": 0}), progress)
    with closing(model.runner), closing(model.cache):
        try:
            if model.load_draft and (draft := model.load_draft(progress)):
                draft.close()
        except StartupError as error:
            log.warning("The draft model could not be pulled: %s", first_line(error))
    return model.runner

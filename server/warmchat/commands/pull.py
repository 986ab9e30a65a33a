"""`warmchat pull`: does a model's slow first start ahead of time."""

from rich.console import Console

from warmchat.logs import start_logging
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.on_disk import size_on_disk
from warmchat.models.files.sentence_modules import is_embedding_model
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.progress_bar import progress_bar
from warmchat.serving.load.assembly import quieten_libraries
from warmchat.serving.load.cpu_fallback import on_gpu_or_cpu
from warmchat.serving.load.loading import find_model
from warmchat.serving.load.plan import check_fit, find_room, plan_models
from warmchat.serving.load.runner_loading import load_runner
from warmchat.settings import Settings
from warmchat.sizes import format_size


def pull(settings: Settings) -> str:
    """Download the model, and pack it if it runs on the fused runner. Returns what was done."""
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
        runner = load_runner(choice, settings, progress)
    runner.close()
    return f"{done}, and packed at {runner.precision}" if runner.name == "fused" else done

"""Measures what a model's matrices are multiplied by, so that a quantiser knows which errors matter."""

import logging
from collections.abc import Sequence
from functools import partial
from importlib.resources import files

import torch

from warmchat.errors import StartupError, Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.progress import Progress
from warmchat.models.quantise.int4_formats import Role, list_projections
from warmchat.models.quantise.weight_format import ROTATION
from warmchat.models.reference.forward import streamed_model
from warmchat.models.spec.model import ModelSpec
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.models.weights import experts

log = logging.getLogger(__name__)

STAGE = "Calibrating"
SEQUENCES = 4  # a sequence's first token has activations unlike any other's, so there are several
MAX_SEQUENCE_LENGTH = 256
MIN_TOKENS = 256  # if the text gives fewer, the tokenizer cannot encode it, and random tokens are used
MAX_SPAN = 256  # products are measured within runs of this many inputs at most, which bounds their memory


def calibration_tokens(checkpoint: Checkpoint, vocabulary: int, max_positions: int) -> list[list[int]]:
    """Sequences of equal length, cut from a text with prose, dialogue, code, mathematics and several languages.

    The chat template is not applied, as some templates include today's date.
    """
    start, tokens = _tokenise(checkpoint, vocabulary)
    if len(tokens) < MIN_TOKENS:
        log.warning("Calibrating %s on random tokens, as it has no tokenizer that can encode text", checkpoint.name)
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocabulary, (SEQUENCES * MAX_SEQUENCE_LENGTH,), generator=generator).tolist()
    stride = len(tokens) // SEQUENCES
    length = min(stride, MAX_SEQUENCE_LENGTH, max_positions)
    sequences = [tokens[index * stride :] for index in range(SEQUENCES)]
    # Give every other sequence the start token, as only some templates begin with it.
    return [(start + each if index % 2 else each)[:length] for index, each in enumerate(sequences)]


def _tokenise(checkpoint: Checkpoint, vocabulary: int) -> tuple[list[int], list[int]]:
    """The start token if there is one, and the text's tokens. Those that the model has no embedding for are dropped."""
    try:
        tokenizer = load_tokenizer(checkpoint)
    except StartupError:
        return [], []
    text = files(__package__).joinpath("calibration.txt").read_text("utf-8")
    tokens = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
    start = tokenizer.bos_token_id
    return [start] if start is not None and start < vocabulary else [], [each for each in tokens if each < vocabulary]


def measure_hessians(
    checkpoint: Checkpoint, spec: ModelSpec, sequences: Sequence[Sequence[int]], progress: Progress
) -> dict[str, torch.Tensor]:
    """For each matrix, the mean product of each pair of its inputs within a span, as [span, input, input].

    That is the Hessian of its outputs' squared error. Matrices that have the same input share one tensor.
    """
    model = streamed_model(checkpoint.config, checkpoint.tensor, checkpoint.table_rows)
    hessians: dict[str, torch.Tensor] = {}

    def record(names: Sequence[str], _: object, inputs: tuple[torch.Tensor]) -> None:
        hessian = input_hessian(inputs[0])
        if not hessian.isfinite().all():
            raise Unsuitable(f"the inputs of {names[0]} are not finite numbers, so a weight before it is damaged")
        hessians.update(dict.fromkeys(names, hessian))

    for projection in list_projections(spec):
        module, _, parameter = projection.names[0].rpartition(".")
        if parameter == experts.DOWN:  # each expert sees too few of the tokens, so all its inputs count alike
            hessians[projection.names[0]] = input_hessian(torch.eye(projection.inputs))
        elif projection.role != Role.HEAD:
            model.get_submodule(module).register_forward_pre_hook(partial(record, projection.names))
    for index, layer in enumerate(model.get_submodule(spec.layer_names)):
        layer.register_forward_hook(lambda *_, done=index + 1: progress(STAGE, done, len(spec.layers)))
    progress(STAGE, 0, len(spec.layers))
    with torch.no_grad():  # the head is not run, as its logits would be large and are of no use
        final_states = model.base_model(torch.tensor(sequences), use_cache=False).last_hidden_state
    record([f"{spec.head}.weight"], None, (final_states,))
    return hessians


def input_hessian(inputs: torch.Tensor) -> torch.Tensor:
    width = inputs.shape[-1]
    span = max(size for size in range(ROTATION, MAX_SPAN + 1, ROTATION) if width % size == 0)
    spans = inputs.reshape(-1, width // span, span).transpose(0, 1)  # [span, token, input]
    return spans.mT @ spans / spans.shape[1]

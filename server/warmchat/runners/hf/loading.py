"""Builds the best runner on transformers' model code that passes its check."""

import copy
import itertools
import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM

from warmchat.errors import StartupError, Unsuitable, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.progress import Progress
from warmchat.models.reference.pretrained import load_causal_lm, load_pretrained
from warmchat.models.reference.text_only import causal_lm_class
from warmchat.models.spec.families import optional_spec
from warmchat.runners.choice import RunnerChoice
from warmchat.runners.cuda.checks import check_length
from warmchat.runners.cuda.support import has_kernels
from warmchat.runners.hf.internals import long_rope_limit, other_layer_kinds, skip_padding_warning
from warmchat.runners.hf.onednn import use_onednn_linears
from warmchat.runners.hf.packed import PackedRunner, packing_obstacle
from warmchat.runners.hf.quantised.model import load_quantised_model, quantised_tolerance
from warmchat.runners.hf.quantised.weight import Weight
from warmchat.runners.hf.seq2seq import Seq2SeqRunner, uncached_decoder_logits
from warmchat.runners.hf.stock import StockRunner
from warmchat.runners.hf.stock_hybrid import HybridStockRunner
from warmchat.runners.hf.torch_model import uncached_logits
from warmchat.runners.interface import Accelerated, Runner
from warmchat.runners.miniature_probe import check_miniature
from warmchat.runners.probe import PROBE_LENGTH, closed_on_failure, probe, probe_length, probe_tokens

log = logging.getLogger(__name__)


def _stock(model: Any, device: str, precision: str, check: Callable[[Runner], None]) -> Runner:
    kinds = (HybridStockRunner, StockRunner) if other_layer_kinds(model.config) else (StockRunner,)
    for kind, token_by_token in itertools.product(kinds, (False, True)):
        try:
            runner = kind(model, device, precision, token_by_token=token_by_token)
            check(runner)
        except Exception as error:
            failure = error
        else:
            return runner
    raise StartupError(f"no runner can keep a cache for this model: {first_line(failure)}") from failure


def _encoder_decoder(checkpoint: Checkpoint, device: str, precision: str) -> Runner:
    model = load_pretrained(AutoModelForSeq2SeqLM, checkpoint, device, precision)
    try:
        runner = Seq2SeqRunner(model, device, precision)
        target = probe_tokens(runner.vocabulary, PROBE_LENGTH)
        source = target[::-1]
        probe(runner, uncached_decoder_logits(model, source, target), lead=[*source, runner.vocabulary])
    except Exception as error:  # an architecture can fail in any way on inputs that it was not written for
        raise StartupError(f"cannot run {checkpoint.name} in {precision}: {first_line(error)}") from error
    return runner


def _packed(model: Any, device: str, precision: str) -> Runner:
    if has_kernels(device):
        from warmchat.runners.cuda.packed import PackedCudaRunner

        return PackedCudaRunner(model, device, precision)
    if not isinstance(model.get_input_embeddings().weight, Weight):
        # An unknown family's code may use a layer's weight without calling the layer.
        use_onednn_linears(model, reorder=optional_spec(model.config) is not None)
    return PackedRunner(model, device, precision)


def stock_reason(config: Any) -> str | None:
    """Why the packed runner will refuse this model, as far as a step without weights can show."""
    if obstacle := packing_obstacle(config):
        return obstacle
    with torch.device("meta"):
        model = causal_lm_class(config).from_config(copy.deepcopy(config), experts_implementation="batched_mm")
    skip_padding_warning(model)
    try:
        PackedRunner(model.eval(), "meta", "float32")
    except Unsuitable as error:
        return str(error)
    except (NotImplementedError, RuntimeError):  # the model's code needs the values of a tensor
        return None
    except Exception as error:  # an architecture can fail in any way under an attention that it was not written for
        return f"it fails under the packed runner's attention ({first_line(error)})"
    return None


def load_torch_runner(
    checkpoint: Checkpoint, device: str, precision: str, without: Collection[str], progress: Progress
) -> Runner:
    progress("Loading weights", 0, 0)
    if checkpoint.config.is_encoder_decoder:
        return _encoder_decoder(checkpoint, device, precision)
    return _best_runner(load_causal_lm(checkpoint, device, precision), checkpoint, device, precision, without, progress)


def load_quantised_runner(choice: RunnerChoice, threads: int, progress: Progress) -> Runner:
    """transformers' own layers on the CPU, with the fused runner's matmul. Raises `Unsuitable`."""
    try:
        model = load_quantised_model(choice.checkpoint, choice.precision, threads, progress)
    except (AttributeError, LookupError, TypeError, AssertionError) as error:  # a family's code can fail in any way
        raise Unsuitable(first_line(error)) from error
    return _best_runner(model, choice.checkpoint, choice.device, choice.label, (), progress)


def _best_runner(
    model: Any, checkpoint: Checkpoint, device: str, precision: str, without: Collection[str], progress: Progress
) -> Runner:
    limits = checkpoint.context, long_rope_limit(model.config)
    length = check_length(*limits) if has_kernels(device) else probe_length(*limits)
    all_expected = uncached_logits(model, probe_tokens(model.config.get_text_config().vocab_size, length))
    expected = all_expected[: probe_length(*limits)]
    check = partial(probe, expected=expected, quantised_tolerance=quantised_tolerance(checkpoint))
    if obstacle := packing_obstacle(model.config):
        log.info("Not using the packed runner: %s", obstacle)
        return _stock(model, device, precision, check)
    try:
        if optional_spec(model.config):
            check_miniature(model.config, lambda small: PackedRunner(small, "cpu", "float32"))
        runner = _packed(model, device, precision)
        with closed_on_failure(runner):
            check(runner)
    except Exception as error:  # an architecture can fail in any way under an attention that it was not written for
        log.warning("The packed runner failed its check, so the stock runner is used: %s", first_line(error))
        return _stock(model, device, precision, check)
    if isinstance(runner, Accelerated):
        from warmchat.runners.cuda.loading import speed_up

        progress("Preparing kernels", 0, 0)
        speed_up(runner, model.config, all_expected, without)
    return runner

"""Files that llama.cpp's quantiser wrote, against llama.cpp's own scores and token ids.

The float files come from the tests' own writer. llama.cpp must give transformers' scores for them, so a wrong belief
that the writer shares with the server fails here.
"""

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.models.gguf.test_families import FAMILIES, WINDOW, YARN_KEYS
from tests.support import llama_cpp
from tests.support.gguf_files import save_tiny_gguf, sizes_of, tokenizer_metadata, write_gguf
from tests.support.gguf_hybrids import save_hybrid
from tests.support.llama_cpp import score_errors
from tests.support.loading import find
from tests.support.models import SMALL_MODEL, logits_of, open_runner
from tests.support.tokenizers import CORPUS, byte_fallback, byte_level
from warmchat.models.reference.forward import reference_logits
from warmchat.models.tokenizer.loading import load_tokenizer

TEXT = " ".join(CORPUS)
PROSE = (
    "The lighthouse stood at the end of a narrow road, three miles from the nearest village. Every evening the keeper "
    "climbed the 112 steps to the lamp, wiped the salt from the glass, and wrote the weather in his book. In winter, "
    "when the road was under water, he saw nobody for weeks, and the ships were his only company. "
) * 2
AWKWARD = "<|im_start|>user\nIt's 12345.6 €,  isn't it?\n\n\tdef f(x):\n    return x**2  # 龘 🙂<|im_end|>\n"
FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
# llama.cpp asks more of these files than the server does.
FAMILIES = FAMILIES | {
    "qwen3": ("qwen3", {"metadata": {"attention.value_length": 64}}),
    "phi3": ("phi3", {"config": {"sliding_window": None}}),  # it ignores Phi-3's window
    "olmo3": ("olmo2", {"config": FOUR_LAYERS, "metadata": WINDOW | YARN_KEYS}),  # and expects a layer without one
}


@pytest.fixture(autouse=True)
def needs_llama_cpp():
    llama_cpp.require()


def save_float_file(folder, *arguments, **options):
    model = save_tiny_gguf(path := folder / "files/tiny.gguf", *arguments, **options)
    return path, model


def stock_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def encode(checkpoint, text):
    return load_tokenizer(checkpoint).encode(text)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_and_the_server_read_a_float_file_as_the_model_that_it_was_made_from(tmp_path, family):
    architecture, options = FAMILIES[family]
    path, model = save_float_file(tmp_path, family, architecture, **options)
    (tokens, scores), checkpoint = llama_cpp.score(path, TEXT), find(path)
    logits = reference_logits(checkpoint.config, checkpoint.tensor, tokens, range(len(tokens)))
    assert score_errors(stock_logits(model, tokens), scores).max() < 0.01
    assert score_errors(logits, scores).max() < 0.01


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "lfm2_moe", "gemma4_unified_text", "qwen3_vl_text"])
def test_llama_cpp_reads_the_tests_files_with_experts_or_latent_attention_as_their_models(tmp_path, family):
    model = save_hybrid(path := tmp_path / "files/tiny.gguf", family)
    tokens, scores = llama_cpp.score(path, TEXT)
    assert np.median(score_errors(stock_logits(model, tokens), scores)) < 0.01  # rounding may flip a router's choice


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_1", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K", "IQ3_M"])
def test_a_quantised_file_gives_llama_cpps_scores(tmp_path, kind):
    """The two round their activations differently, which gives 0.03 to 0.05. Rounding weights to 4 bits gives 0.5."""
    path = llama_cpp.quantise(save_float_file(tmp_path)[0], kind)
    (tokens, scores), runner = llama_cpp.score(path, TEXT), open_runner(path)
    assert (runner.name, runner.precision) == ("fused", kind)
    assert score_errors(logits_of(runner, tokens), scores).mean() < 0.08


@pytest.mark.parametrize("tokenizer", [byte_level, byte_fallback])
def test_a_quantised_files_tokenizer_gives_llama_cpps_ids(tmp_path, tokenizer):
    metadata = {"tokenizer.ggml.merges": None, "tokenizer.ggml.pre": None} | tokenizer_metadata(tokenizer())
    config = {"vocab_size": tokenizer().get_vocab_size()}
    path = llama_cpp.quantise(save_float_file(tmp_path, config=config, metadata=metadata)[0], "Q8_0")
    assert encode(find(path), TEXT) == llama_cpp.tokenise(path, TEXT)


def convert_smollm(model, tokenizer, path):
    """Write a float16 file, as llama.cpp's converter does."""
    config, tensors = model.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE rotates neighbouring outputs
            weights = weights.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weights.half() if weights.ndim == 2 else weights
        tensors[names.get_name(name, try_suffixes=[".weight"])] = stored.detach().numpy()
    metadata = sizes_of(config) | tokenizer_metadata(tokenizer.backend_tokenizer)
    metadata |= {"tokenizer.ggml.pre": "smollm", "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id}
    write_gguf(path, "llama", metadata | {"rope.freq_base": float(config.rope_parameters["rope_theta"])}, tensors)
    return path


@pytest.mark.long
def test_a_real_model_at_q4_k_m_gives_llama_cpps_ids_and_scores(tmp_path):
    original = find(SMALL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(original.folder, dtype=torch.float32)
    source = convert_smollm(model, load_tokenizer(original), tmp_path / "smollm.gguf")
    path = llama_cpp.quantise(source, "Q4_K_M")
    source.unlink()
    assert encode(find(path), AWKWARD) == llama_cpp.tokenise(path, AWKWARD) == encode(original, AWKWARD)
    (tokens, scores), runner = llama_cpp.score(path, PROSE), open_runner(path)
    assert (runner.name, runner.precision) == ("fused", "Q4_K_M")
    assert score_errors(logits_of(runner, tokens), scores).mean() < 0.1  # measured: 0.06
    assert 0.1 < score_errors(stock_logits(model, tokens), scores).mean() < 0.4  # the unquantised model: 0.21

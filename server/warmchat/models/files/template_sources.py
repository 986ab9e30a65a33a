"""Names a model on Hugging Face whose chat template suits a GGUF that has none, as many of Ollama's do."""

from collections.abc import Collection

from warmchat.models.weights.gguf.file import GgufFile

BY_ARCHITECTURE = {
    "gemma2": "google/gemma-2-9b-it",
    "gemma3": "google/gemma-3-4b-it",
    "gemma4": "google/gemma-4-31B-it",
    "glm4moe": "zai-org/GLM-4.5-Air",
    "gpt-oss": "openai/gpt-oss-20b",
    "lfm2": "LiquidAI/LFM2-1.2B",
    "lfm2moe": "LiquidAI/LFM2-8B-A1B",
    "lfm3": "LiquidAI/LFM3-1.7B",
    "mistral3": "mistralai/Ministral-3-8B-Instruct-2512",
    "muse-glimmer": "meta-models/Muse-Glimmer-30B",
    "nemotron_h_moe": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "qwen3": "Qwen/Qwen3-8B",
    "qwen3moe": "Qwen/Qwen3-30B-A3B",
    "qwen3next": "Qwen/Qwen3-Next-80B-A3B-Instruct",
    "qwen3vl": "Qwen/Qwen3-VL-4B-Instruct",
    "qwen3vlmoe": "Qwen/Qwen3-VL-30B-A3B-Instruct",
    "qwen35": "Qwen/Qwen3.5-9B",
    "qwen35moe": "Qwen/Qwen3.5-35B-A3B",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
# Several makers share these architectures, so a control token decides. The first match wins.
BY_CONTROL_TOKEN = {
    ("deepseek2", "[gMASK]"): "zai-org/GLM-4.7-Flash",
    ("deepseek2", "<｜Assistant｜>"): "deepseek-ai/DeepSeek-V3.1",  # noqa: RUF001
    ("llama", "<|start_header_id|>"): "meta-llama/Llama-3.1-8B-Instruct",
    ("llama", "[INST]"): "mistralai/Mistral-7B-Instruct-v0.3",
    ("olmo2", "<functions>"): "allenai/Olmo-3-7B-Instruct",
    ("phi3", "<|im_sep|>"): "microsoft/phi-4",
    ("phi3", "<|assistant|>"): "microsoft/Phi-3.5-mini-instruct",
    ("qwen2", "<|im_start|>"): "Qwen/Qwen2.5-7B-Instruct",
}


def template_source(file: GgufFile, tokens: Collection[str]) -> str | None:
    """The family's usual chat model. A fine-tune may have been trained on another template, so it is only advice."""
    by_token = (
        model
        for (architecture, token), model in BY_CONTROL_TOKEN.items()
        if architecture == file.architecture and token in tokens
    )
    return next(by_token, BY_ARCHITECTURE.get(file.architecture))

"""Tiny random image models of each family, with transformers' own processors."""

import copy
import json
import re
from datetime import date

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.engines import Driver
from tests.support.models import ARCHITECTURES, SIZES, STARTING_AS_ZEROS, VOCABULARY
from tests.support.tokenizers import byte_level, for_transformers
from tests.support.vision import TEMPLATE, saved, url_of
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.prompt.builder import PromptBuilder
from warmchat.prompt.multimodal.images import ImageEncoder
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template.render import Template
from warmchat.prompt.tokenizer import PromptTokenizer, TokenizerCache
from warmchat.protocol.options import Options
from warmchat.runners.hf.vision.finding import open_vision

QWEN_TOKENS = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", "image": "<|image_pad|>"}
QWEN_TOKENS |= {"video": "<|video_pad|>"}
GEMMA_3_TOKENS = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
GEMMA_4_TOKENS = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
GEMMA_4_TOKENS |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "num_position_embeddings": 16}
GEMMA_TOWER = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA_4_TOWER = GEMMA_TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 512}
UNIFIED_TOWER = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 160}
DEEPSTACK, BOTH_WAYS = {"deepstack_visual_indexes": [0, 2]}, {"use_bidirectional_attention": "vision"}
# For each "MODEL_TYPE" or "MODEL_TYPE VARIANT": its text model among `ARCHITECTURES`, changes to that, and its tower.
IMAGE_FAMILIES = {
    "qwen3_vl": ("qwen3_vl_text", {}, QWEN_TOWER | DEEPSTACK),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {}, QWEN_TOWER | DEEPSTACK),
    "qwen3_5": ("qwen3_5_text", {"attention_bias": False}, QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, QWEN_TOWER),
    "qwen4": ("qwen4_text", {"indexer_budget": 32}, QWEN_TOWER),
    "qwen4_moe": ("qwen4_moe_text", {}, QWEN_TOWER),
    "gemma3": ("gemma3_text", {}, GEMMA_TOWER | {"image_size": 64, "vision_use_head": False}),
    "gemma4": ("gemma4_text", {}, GEMMA_4_TOWER | {"use_clipped_linears": True}),
    "gemma4 with experts": ("gemma4_text with experts", BOTH_WAYS, GEMMA_4_TOWER | {"standardize": True}),
    "gemma4_unified": ("gemma4_unified_text", BOTH_WAYS, UNIFIED_TOWER),
}


def _without_video(processor_class, **parts):
    """Its video processor would need torchvision."""
    unchecked = {"check_argument_for_proper_class": lambda *_: None}
    return type(processor_class.__name__, (processor_class,), unchecked)(**parts, video_processor=None)


class UnifiedImages(transformers.Gemma4ImageProcessorPil):
    """Gemma 4's small patches, joined into one for each token. transformers' class for that needs torchvision."""

    def preprocess(self, images, **options):
        output = super().preprocess(images, **options | {"return_tensors": "pt"})
        side, size = self.pooling_kernel_size, self.patch_size
        patches = torch.zeros(len(output.pixel_values), output.pixel_values.shape[1] // side**2, 3 * (side * size) ** 2)
        places = torch.full((*patches.shape[:2], 2), -1)
        for index, (small, positions) in enumerate(zip(output.pixel_values, output.image_position_ids, strict=True)):
            columns, rows = ((positions.amax(0) + 1) // side).tolist()
            grid = small[: rows * columns * side**2].view(rows, side, columns, side, size, size, 3)
            patches[index, : rows * columns] = grid.permute(0, 2, 1, 4, 3, 5, 6).reshape(rows * columns, -1)
            places[index, : rows * columns] = torch.tensor([(x, y) for y in range(rows) for x in range(columns)])
        output["pixel_values"], output["image_position_ids"] = patches, places
        return output


def tiny_processor(model_type):
    """Also returns the whole config's settings for it."""
    tokens = QWEN_TOKENS if "qwen" in model_type else GEMMA_3_TOKENS if model_type == "gemma3" else GEMMA_4_TOKENS
    written = {
        "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
        "gemma3": "<start_of_image>",
        "gemma4": "<|image|>",
    }
    template = TEMPLATE.replace("<image>", next(text for name, text in written.items() if model_type.startswith(name)))
    tokenizer = for_transformers(byte_level(VOCABULARY - len(tokens)), template)
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    named = copy.deepcopy(tokenizer)
    named._set_model_specific_special_tokens({f"{name}_token": token for name, token in tokens.items()})
    if "qwen" in model_type:
        size, halves = {"shortest_edge": 16 * 16, "longest_edge": 72 * 72}, [0.5] * 3
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size, image_mean=halves, image_std=halves)
        return _without_video(transformers.Qwen3VLProcessor, image_processor=images, tokenizer=named), ids
    if model_type == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 64, "width": 64}, image_seq_length=64)
        settings = {name.replace("_id", "_index"): number for name, number in ids.items()}
        return transformers.Gemma3Processor(images, named, image_seq_length=64), settings | {"mm_tokens_per_image": 64}
    is_unified = model_type == "gemma4_unified"
    images = (UnifiedImages if is_unified else transformers.Gemma4ImageProcessorPil)(patch_size=4, max_soft_tokens=140)
    kind = transformers.Gemma4UnifiedProcessor if is_unified else transformers.Gemma4Processor
    processor = _without_video(kind, feature_extractor=None, image_processor=images, tokenizer=named)
    return processor, {name: number for name, number in ids.items() if "oa_" not in name} | {"audio_config": None}


class ImageModel:
    """A checkpoint in `folder`, and the same model and processor as transformers runs them."""

    def __init__(self, folder, family, tower_changes=None, **text_changes):
        torch.manual_seed(0)
        self.folder, model_type = folder, family.split()[0]
        text, changes, tower = IMAGE_FAMILIES[family]
        self.processor, settings = tiny_processor(model_type)
        text_config = copy.deepcopy(SIZES | ARCHITECTURES[text] | changes | text_changes)
        if "qwen" in family:  # far from the usual sections, so that it shows if they are not read
            text_config["rope_parameters"] |= {"mrope_section": [14, 1, 1]}
        tower = tower | (tower_changes or {})
        tower |= {"out_hidden_size": text_config["hidden_size"]} if "qwen" in family else {}
        config = AutoConfig.for_model(model_type, text_config=text_config, vision_config=tower, **settings)
        self.model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        for name, tensor in self.model.state_dict().items():
            _randomise(name, tensor, is_gemma4="gemma4" in family)
        self.model.save_pretrained(folder)
        if model_type == "gemma3":  # under the names that it was published with
            stored = load_file(path := folder / "model.safetensors")
            tensors = {re.sub(r"^vision_tower", r"\g<0>.vision_model", name): each for name, each in stored.items()}
            save_file({name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"})
        self.processor.tokenizer.save_pretrained(folder)
        image_settings = json.loads(self.processor.image_processor.to_json_string())
        (folder / "preprocessor_config.json").write_text(json.dumps(image_settings))

    def inputs(self, messages, **options):
        """`messages` hold texts and PIL images, and take turns as the user's and the assistant's."""
        parts = [[_part(each) for each in message] for message in messages]
        chat = [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(parts)]
        prompt = self.processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        images = [each for message in messages for each in message if not isinstance(each, str)]
        return self.processor(
            text=[prompt], images=[images] if images else None, return_tensors="pt", padding=False, **options
        )

    def logprobs(self, messages, reply, **options):
        """The prompt's token ids, and a row for each token of the reply, from transformers' `generate`."""
        inputs = self.inputs(messages, **options)
        length = inputs.input_ids.shape[1]
        # Gemma 4 12B's forward lets every layer see a whole image. With a static cache, as in llama.cpp and in the
        # other Gemma 4 models, only the layers with a window do.
        cache = "static" if self.model.config.model_type == "gemma4_unified" else None
        output = self.model.generate(
            **inputs,
            cache_implementation=cache,
            max_new_tokens=len(reply),
            do_sample=False,
            eos_token_id=[VOCABULARY],
            prefix_allowed_tokens_fn=lambda _, tokens: [reply[len(tokens) - length]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return inputs.input_ids[0].tolist(), torch.cat(output.logits).log_softmax(-1).numpy()


def _randomise(name, tensor, *, is_gemma4):
    """Much starts as zeros, ones or infinity, which would hide its loss."""
    if name.endswith(("put_min", "put_max")):
        tensor.fill_((1.5 + torch.rand(())) * (1 if name.endswith("max") else -1))
    elif name.endswith(("std_bias", "std_scale")):
        tensor.normal_()
    elif tensor.ndim > 1 and "language_model" not in name:
        tensor.normal_(std=0.1)
    elif tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith(STARTING_AS_ZEROS)):
        tensor += torch.randn_like(tensor) * 0.2
    if is_gemma4 and name.endswith("q_norm.weight"):  # it has no other attention scale
        tensor *= len(tensor) ** -0.5


def _part(content, **settings):
    if isinstance(content, str):
        return {"type": "text", "text": content}
    return {"type": "image_url", "image_url": {"url": url_of(saved(content))} | settings}


def content_of(message, **settings):
    """As a client sends it."""
    return [_part(each, **settings) for each in message]


class Seeing:
    """A model's prompts and its engine, driven by hand."""

    def __init__(self, checkpoint, runner, most_tokens=None, template=None, **engine):
        tokenizer, self.vision = load_tokenizer(checkpoint), open_vision(checkpoint, runner, most_tokens)
        self.encoder = ImageEncoder(self.vision, tokenizer, runner.vocabulary, 1 << 24)
        template = Template(tokenizer, template)
        template.image_text = self.encoder.in_template
        texts = PromptTokenizer(tokenizer.backend_tokenizer, template.text, tokenizer.unk_token)
        self.prompts = PromptBuilder(template, texts, 1024, None, runner.vocabulary, MultimodalInputs(self.encoder))
        self.driver, self.conversation = Driver(runner, **{"states": 64} | engine), TokenizerCache()

    def prompt(self, messages, **settings):
        path = [
            {"id": str(index), "role": ("user", "assistant")[index % 2], "content": content_of(each, **settings)}
            for index, each in enumerate(messages)
        ]
        return self.prompts.build(path, Options(max_tokens=8), date.today(), self.conversation)

    def add(self, prompt, max_tokens=4, **options):
        options = {"temperature": 0, "logprobs": VOCABULARY} | options
        return self.driver.add(prompt.tokens, max_tokens, placeholders=prompt.new_embeddings(), **options)

    def reply(self, prompt, *arguments, **options):
        turn = self.add(prompt, *arguments, **options)
        self.driver.finish()
        return turn


def logprobs_of(turn):
    """A row for each token of a reply that listed all of its alternatives."""
    return np.array([[score for _, score in sorted(choice.alternatives)] for choice in turn.choices])


def assert_sees_as_transformers(seeing, reference, messages, tolerance, settings=(), **options):
    prompt = seeing.prompt(messages, **dict(settings))
    turn = seeing.reply(prompt)
    tokens, expected = reference.logprobs(messages, turn.tokens, **options)
    assert list(map(prompt.new_embeddings().token, prompt.tokens)) == tokens
    errors = np.sort(np.abs(logprobs_of(turn) - expected).max(axis=1))
    # The fused runner rounds its KV, which now and then turns a close choice of an expert or of an indexer.
    assert errors[-2 if seeing.driver.runner.name == "fused" else -1] < tolerance, errors
    return turn

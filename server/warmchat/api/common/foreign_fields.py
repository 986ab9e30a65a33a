"""What other servers' and front ends' request fields mean here."""

from typing import Any

# Accepted in silence, as they never change the answer.
IGNORED_FIELDS = frozenset(
    # Billing, tracing and caching.
    {"model", "user", "metadata", "safety_identifier", "service_tier", "stream_options", "storage_routing"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "client_metadata"}
    | {"cache_prompt", "n_cache_reuse", "id_slot", "access_programs", "api_type", "api_server", "legacy_api"}
    # Loading, speed, and the size of the context, which are the operator's to set.
    | {"keep_alive", "num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv"}
    | {"use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only", "draft_num_predict", "speculative_ngram"}
    | {"truncation_length", "num_keep", "n_keep", "max_tokens_second"}
    # What else a response shows.
    | {"n_probs", "timings_per_token", "return_progress", "reasoning_format", "include_reasoning"}
    | {"skip_special_tokens", "spaces_between_special_tokens"}
    # The settings of samplers that are refused when they are on.
    | {"mirostat_tau", "mirostat_eta", "smoothing_curve", "adaptive_decay", "dynatemp_exponent"}
    | {"dynatemp_low", "dynatemp_high", "dynatemp_min", "dynatemp_max"}
)

# Native options that a request may give under the same name. Many are also OpenAI's names.
PASSED_THROUGH = (
    *("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias", "max_tokens"),
    *("parallel_tool_calls", "top_k", "min_p", "min_tokens", "stop_token_ids", "repetition_penalty", "bad_words"),
    *("word_bias", "soft_prompt", "beams", "length_penalty", "draft_tokens", "template_args", "json_schema"),
    *("reasoning_tokens", "temperature_last", "xtc_probability", "xtc_threshold", "penalty_last_n", "dry_multiplier"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
)
BUDGET_NAMES = ("thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget_tokens")
RANGE_NAMES = ("rep_pen_range", "repetition_penalty_range", "repetition_context_size")  # in which 0 is everything
NO_END_NAMES = ("ignore_eos", "ban_eos_token")  # which ban the model's end tokens
# Of two names for one option, the later wins.
OTHER_NAMES = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens", "max_completion_tokens"), "max_tokens"),
    **dict.fromkeys(("rep_pen", "repeat_penalty"), "repetition_penalty"),
    **dict.fromkeys(("stopping_strings", "stop_sequence", "stop_sequences"), "stop"),
    **dict.fromkeys(("repeat_last_n", *RANGE_NAMES), "penalty_last_n"),
    **dict.fromkeys(BUDGET_NAMES, "reasoning_tokens"),
    "sampler_seed": "seed",
    "min_length": "min_tokens",
    "num_beams": "beams",
    "dry_range": "dry_penalty_last_n",
    "guided_json": "json_schema",
    "chat_template_kwargs": "template_args",
}

# Fields that would change the answer, each with the values that switch it off.
REFUSED_FIELDS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("grammar", "grammar_string", "guided_regex", "guided_choice", "guided_grammar"), ("",)),
    **dict.fromkeys(("chat_template", "negative_prompt", "reasoning_budget_message"), ("",)),
    **dict.fromkeys(("structured_outputs", "lora", "allowed_token_ids", "truncate_prompt_tokens"), ([], {})),
    **dict.fromkeys(("banned_strings", "banned_tokens", "custom_token_bans", "logits_processors"), ([], "")),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "dynamic_temperature", "smoothing_factor"), (0,)),
    **dict.fromkeys(("top_a", "epsilon_cutoff", "eta_cutoff", "skew", "penalty_alpha", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("repetition_decay", "n_indent"), (0,)),
    **dict.fromkeys(("use_beam_search", "early_stopping"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "continue_final_message", "logits", "prompt_logits"), (False,)),
    **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("best_of", "n_cmpl", "add_generation_prompt", "add_bos_token", "penalize_newline"), (1,)),
    **dict.fromkeys(("top_n_sigma", "nsigma", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("min_keep", "rep_pen_slope"), (0, 1)),
    "adaptive_target": (-1, -0.01),
    **dict.fromkeys(("prompt_logprobs", "moderation"), ()),
}

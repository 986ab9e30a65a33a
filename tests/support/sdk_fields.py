"""What the server does with each field of the SDKs' request types. `tests/api/test_sdk_fields.py` checks it."""


def classes(*, works="", no_effect="", refused=""):
    """Each argument lists ends of paths, between commas or on lines of their own."""
    lists = {"works": works, "no effect": no_effect, "refused": refused}
    return {
        end.strip(): name for name, ends in lists.items() for end in ends.replace("\n", ",").split(",") if end.strip()
    }


# A tool that only its maker can run is left out of the prompt, so it counts as having no effect.
OPENAI = classes(
    works="$ model, $ stream, $ temperature, $ top_p",
    no_effect="$ user",
)
SAMPLING = classes(
    works="$ frequency_penalty, $ presence_penalty, $ logit_bias, $ logprobs, $ max_tokens, $ n, $ seed, $ stop"
)
STREAM_OPTIONS = classes(works="$ stream_options, include_usage", no_effect="include_obfuscation")
SHARED = classes(
    works="$ parallel_tool_calls, $ top_logprobs, $ tools, $ tool_choice, verbosity",
    no_effect="""
        $ metadata, $ prompt_cache_key, $ prompt_cache_retention, $ safety_identifier, $ service_tier
        prompt_cache_breakpoint
    """,
    refused="$ moderation",
)
CHAT = classes(
    works="""
        $ messages, $ max_completion_tokens, $ modalities, $ reasoning_effort, $ response_format
        <developer>, <system>, <user>, <assistant>, <tool>, <developer> content, <system> content, <user> content
        <assistant> content, <tool> content, <developer> name, <system> name, <user> name, <assistant> name
        <assistant> refusal, <assistant> tool_calls, <tool> tool_call_id
        <text>, <text> text, <refusal>, <refusal> refusal, <image_url>, <image_url> image_url, image_url url
        image_url detail
        <file>, <file> file, file file_data, file filename
        tools <function>, tool_calls <function>, tool_choice <function>, <function> id, <function> function
        function name
        function arguments, function description, function parameters, function strict
        <custom>, <custom> id, <custom> custom, custom name, custom input, custom description, custom format
        <grammar>, <grammar> grammar, grammar definition
        <allowed_tools>, <allowed_tools> allowed_tools, allowed_tools mode, allowed_tools tools
        <json_object>, <json_schema>, <json_schema> json_schema, json_schema schema, json_schema strict
    """,
    no_effect="""
        $ store, $ prediction, $ prompt_cache_options, json_schema name, json_schema description, grammar syntax
    """,
    refused="""
        $ audio, $ functions, $ function_call, $ web_search_options, messages <function>, <input_audio>, file file_id
        <assistant> audio, <assistant> function_call
    """,
)
COMPLETIONS = classes(works="$ prompt, $ echo, $ best_of", refused="$ suffix")
RESPONSES = classes(
    works="""
        $ input, $ instructions, $ max_output_tokens, $ previous_response_id, $ store, $ truncation, $ include
        $ reasoning, reasoning context, reasoning effort, reasoning mode, $ text, text format
        $ prompt_cache_options, prompt_cache_options prewarm
        <message>, <message> role, <message> content, <input_text>, <input_text> text, <output_text>, <output_text> text
        <refusal>, <refusal> refusal, <input_image>, <input_image> image_url, <input_image> detail
        <input_file>, <input_file> file_data, <input_file> filename
        <function_call>, <function_call> arguments, <function_call> call_id, <function_call> name
        <function_call> namespace
        <function_call_output>, <function_call_output> call_id, <function_call_output> output
        <custom_tool_call>, <custom_tool_call> call_id, <custom_tool_call> input, <custom_tool_call> name
        <custom_tool_call> namespace, <custom_tool_call_output>, <custom_tool_call_output> call_id
        <custom_tool_call_output> output, <reasoning>, <reasoning> content, <reasoning_text>, <reasoning_text> text
        <additional_tools>, <additional_tools> tools, <tool_search_output>, <tool_search_output> tools
        <item_reference>, <item_reference> id, <compaction>, <compaction> encrypted_content
        <function>, <function> name, <function> description, <function> parameters, <function> strict, allowed_callers
        <custom>, <custom> name, <custom> description, <custom> format, <text>, <grammar>, <grammar> definition
        <namespace>, <namespace> name, <namespace> description, <namespace> tools
        <allowed_tools>, <allowed_tools> mode, <allowed_tools> tools
        <json_object>, <json_schema>, <json_schema> schema, <json_schema> strict
    """,
    no_effect="""
        $ access_programs, $ background_options, $ image, $ max_tool_calls, $ storage_routing, $ stream_options
        prompt_cache_options comparison_response_id, prompt_cache_options mode, prompt_cache_options ttl
        reasoning summary, reasoning generate_summary, <reasoning> summary, <reasoning> encrypted_content
        id, status, phase, caller, async, defer_loading, output_schema, <output_text> annotations
        <output_text> logprobs
        <input_file> detail, <function_call_output> name, <function_call_output> namespace, <additional_tools> role
        <tool_search_output> call_id, <tool_search_output> execution, <grammar> syntax, <json_schema> name
        <json_schema> description
        <file_search_call>, <web_search_call>, <code_interpreter_call>, <image_generation_call>, <tool_search_call>
        tools <file_search>, tools <computer>, tools <computer_use_preview>, tools <web_search>
        tools <web_search_preview>
        tools <mcp>, tools <code_interpreter>, tools <programmatic_tool_calling>, tools <image_generation>
        tools <local_shell>, tools <shell>, tools <tool_search>, tools <apply_patch>, tools <clock>
        tools <video_read>
    """,
    refused="""
        $ background, $ context_management, $ conversation, $ prompt, reasoning experimental
        <input_image> file_id, <input_file> file_id, <input_file> file_url, <input_audio>, <input_video_reference>
        <computer_call>, <computer_call_output>, <local_shell_call>, <local_shell_call_output>, <shell_call>
        <shell_call_output>, <apply_patch_call>, <apply_patch_call_output>, <clock_call>, <clock_call_output>
        <mcp_list_tools>, <mcp_approval_request>, <mcp_approval_response>, <mcp_call>, <program>, <program_output>
        <video_metadata_call>, <video_metadata_call_output>, <video_read_call>, <video_read_call_output>
        <configuration_update>, <reasoning_deadline>, <current_time_reminder>, <compaction_trigger>
        tool_choice <file_search>, tool_choice <mcp>, tool_choice <programmatic_tool_calling>, tool_choice <apply_patch>
        tool_choice <shell>
    """,
)
MESSAGES = classes(
    works="""
        $ model, $ stream, $ max_tokens, $ messages, $ system, $ stop_sequences, $ tools, $ tool_choice
        $ thinking, <enabled>, <enabled> budget_tokens, <disabled>, <adaptive>, <between_tools>
        $ output_config, output_config effort, output_config format, <json_schema>, <json_schema> schema
        <user>, <user> content, <assistant>, <assistant> content, <system>, <system> content, <text>, <text> text
        <image>, <image> source, <image> transformations, oversized_image, <base64>, <base64> data
        <document>, <document> source, <document> title, <document> context, <text> data, <content>, <content> content
        <search_result>, <search_result> content, <search_result> source, <search_result> title
        <thinking>, <thinking> thinking, <tool_use>, <tool_use> id, <tool_use> name, <tool_use> input
        <tool_result>, <tool_result> tool_use_id, <tool_result> content, <tool_result> is_error, <tool_result> status
        <tool_reference>, <tool_reference> tool_name
        <auto>, <any>, <tool>, <tool> name, <none>, disable_parallel_tool_use
        <custom>, <custom> name, <custom> description, <custom> input_schema, <custom> input_examples, <custom> strict
        <object>, <object> properties, <object> required
    """,
    no_effect="""
        $ container, $ diagnostics, $ inference_geo, $ metadata, $ service_tier, $ speed, $ user_profile_id
        $ workspace_id
        cache_control, citations, display, media_type, <thinking> signature, caller, toolset_name
        <custom> allowed_callers, <custom> defer_loading, <custom> eager_input_streaming
        <redacted_thinking>, <server_tool_use>, <web_search_tool_result>, <web_fetch_tool_result>
        <code_execution_tool_result>, <bash_code_execution_tool_result>, <text_editor_code_execution_tool_result>
        <tool_search_tool_result>
        <bash_20250124>, <browser_toolset_20260801>, <code_execution_20250522>, <code_execution_20250825>
        <code_execution_20260120>, <code_execution_20260521>, <computer_toolset_20260801>, <memory_20250818>
        <text_editor_20250124>, <text_editor_20250429>, <text_editor_20250728>, <tool_search_tool_bm25_20251119>
        <tool_search_tool_regex_20251119>, <wait_20261101>, <web_fetch_20250910>, <web_fetch_20260209>
        <web_fetch_20260309>, <web_fetch_20260318>, <web_search_20250305>, <web_search_20260209>
        <web_search_20260318>
    """,
    refused="""
        <url>, <file>, <browser_state>, <container_upload>, <content> content <image>
        <user> content <thinking>, <user> content <tool_use>
        <assistant> content <image>, <assistant> content <document>, <assistant> content <tool_result>
    """,
)
OLLAMA = classes(
    works="""
        $ model, $ stream, $ format, $ think, $ logprobs, $ top_logprobs, $ options, images
        seed, num_predict, top_k, top_p, temperature, stop, repeat_last_n, repeat_penalty, presence_penalty
        frequency_penalty
    """,
    no_effect="""
        $ keep_alive, numa, num_ctx, num_batch, num_gpu, main_gpu, low_vram, f16_kv, logits_all, vocab_only, use_mmap
        use_mlock, embedding_only, num_thread, num_keep, mirostat_tau, mirostat_eta
    """,
    refused="tfs_z, typical_p, mirostat, penalize_newline",
)
OLLAMA_CHAT = classes(
    works="""
        $ messages, messages role, messages content, messages thinking, messages tool_name, messages tool_calls
        tool_calls function, function name, function arguments, $ tools, tools type, tools function
        function description
        function parameters, <object>, <object> $defs, <object> items, <object> required, <object> properties
    """
)
OLLAMA_GENERATE = classes(
    works="$ prompt, $ system, $ context, $ raw", refused="$ suffix, $ template, $ width, $ height, $ steps"
)

FIELDS = {
    "/v1/chat/completions": OPENAI | SAMPLING | STREAM_OPTIONS | SHARED | CHAT,
    "/v1/completions": OPENAI | SAMPLING | STREAM_OPTIONS | COMPLETIONS,
    "/v1/responses": OPENAI | SHARED | RESPONSES,
    "/v1/messages": MESSAGES,
    "/api/chat": OLLAMA | OLLAMA_CHAT,
    "/api/generate": OLLAMA | OLLAMA_GENERATE,
}

"""What becomes of a request's fields that torchberry does not implement.

A field is ignored only if it cannot change the answer. Any other is refused by name, a misspelt one
too, unless its value asks for nothing.
"""

from collections.abc import Container, Mapping
from typing import Any

from torchberry.api.errors import bad_input

HARMLESS = frozenset(
    {
        *("user", "safety_identifier", "metadata", "store", "request_id", "session_id"),
        *("service_tier", "priority", "prediction", "stream_interval"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
        *("cache_control", "speed", "inference_geo", "user_profile_id", "diagnostics"),
        *("stream_options", "storage_routing"),
        # Each only says how to do something that is refused.
        *("truncation_side", "spaces_between_special_tokens", "routed_experts_prompt_start"),
        *("mm_payload", "guided_decoding_backend", "max_tool_calls"),
    }
)
SWITCHES = (
    *("echo", "use_beam_search", "include_stop_str_in_output", "continue_final_message"),
    *("return_token_ids", "return_tokens_as_token_ids", "return_token_offsets"),
    *("return_prompt_text", "return_weight_versions", "return_mm_kwargs", "background"),
)
NEUTRAL: dict[str, object] = {
    **dict.fromkeys(SWITCHES, False),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens", "include_reasoning"), True),
    "modalities": ["text"],
    "verbosity": "medium",
    "function_call": "none",
    "top_logprobs": 0,
    "web_search_options": None,  # an empty object turns it on
}
"""The value at which a field asks for what is done anyway. For other fields, an empty one."""
ADVICE = {
    "functions": "Give them as `tools`.",
    "function_call": "Use `tools` and `tool_choice`.",
    "use_beam_search": "Use `num_beams`.",
    **dict.fromkeys(("grammar", "guided_grammar", "json_schema"), "Use `response_format`."),
    **dict.fromkeys(
        ("reasoning", "thinking", "enable_thinking"), "A chat completion takes `reasoning_effort`."
    ),
    **dict.fromkeys(
        ("previous_response_id", "conversation", "thread"), "Send the whole conversation each time."
    ),
}


def refuse_unsupported(fields: Mapping[str, Any], supported: Container[str]) -> None:
    for name, value in fields.items():
        if value is None or name in supported or name in HARMLESS:
            continue
        if value != NEUTRAL[name] if name in NEUTRAL else value not in ("", [], {}):
            advice = ADVICE.get(name, "Leave it out.")
            name = ascii(name[:80])[1:-1]
            raise bad_input(name, f"`{name}` is not supported, and may change the answer. {advice}")

"""Tiny configs for every native family, with each setting that changes its wiring."""

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE = PARTIAL | {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [9.0] * 6,
    "original_max_position_embeddings": 256,
}
PHI = {"hidden_size": 96, "head_dim": 16}
SLIDING = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
    "attention_bias": True,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 37, "num_experts_per_tok": 4, "moe_intermediate_size": 21}
GEMMA = {"sliding_window": 19, "query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 19,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
}
GEMMA4_SMALL = GEMMA4 | {
    "hidden_size_per_layer_input": 9,
    "vocab_size_per_layer_input": 261,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 21}
QWEN35 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN35_EXPERTS = QWEN_EXPERTS | {"num_experts": 9, "shared_expert_intermediate_size": 19}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "head_dim": ...}
GROWING = YARN | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
MODELS = {
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4_LARGE
        | GEMMA4_EXPERTS
        | {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4_LARGE | {"attention_bias": True}),
    "gpt-oss": ("gpt_oss", EXPERTS | {"sliding_window": 19}),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 7, "block_ffn_dim_multiplier": 1.5}),
    "lfm2-biased": ("lfm2", LFM2 | {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "ministral3": ("ministral3", {"rope_parameters": GROWING | {"factor": 16.0}}),
    "qwen3.5": ("qwen3_5_text", QWEN35 | {"attention_bias": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN35 | QWEN35_EXPERTS | {"intermediate_size": ...}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "granite": ("granite", GRANITE | {"mlp_bias": True, "tie_word_embeddings": True}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "ministral": (
        "ministral",
        {"sliding_window": 19, "layer_types": ["full_attention", *["sliding_attention"] * 2]},
    ),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 21}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3-moe-sparse": (
        "qwen3_moe",
        QWEN_EXPERTS | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 19},
    ),
    "llama": ("llama", {}),
    "llama-biased-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-3-rope": ("llama", {"rope_parameters": LLAMA3}),
    "llama-linear-rope": ("llama", {"rope_parameters": YARN | {"rope_type": "linear"}}),
    "llama-no-groups": ("llama", {"num_key_value_heads": 6, "head_dim": 34}),
    "mistral-window": ("mistral", {"sliding_window": 21}),
    "llama-wide-heads": ("llama", {"hidden_size": 300, "head_dim": 80, "num_hidden_layers": 1}),
    "mistral-long-window": ("mistral", {"sliding_window": 100}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-window": ("qwen2", SLIDING | {"num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN | {"original_max_position_embeddings": 128}}),
    "qwen3": ("qwen3", SLIDING | {"head_dim": 22, "tie_word_embeddings": True}),
    "qwen3-biased": ("qwen3", {"attention_bias": True}),
    "phi3": ("phi3", {"sliding_window": 21}),
    "phi3-partial": ("phi3", PHI | {"rope_parameters": PARTIAL, "tie_word_embeddings": True}),
    "phi3-longrope": (
        "phi3",
        PHI | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3-window": (
        "smollm3",
        {
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 19,
            "mlp_bias": True,
        },
    ),
}

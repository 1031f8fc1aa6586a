"""Each family's config.json, spelt as its makers spell it, since that is what Ollama's converter reads."""

VOCABULARY = 384
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 2,
    "eos_token_id": 1,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
NARROW = TEXT | {"head_dim": 16}
VIT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512, "beta_fast": 32.0}
YARN |= {"beta_slow": 1.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
ROUTED |= {"routed_scaling_factor": 1.5, "n_group": 1, "topk_group": 1}
MLA = {key: value for key, value in TEXT.items() if key != "head_dim"} | ROUTED | {"num_key_value_heads": 4}
MLA |= {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
MLA |= {"v_head_dim": 64, "rope_theta": 1e6}

GEMMA = TEXT | {"tie_word_embeddings": True, "query_pre_attn_scalar": 32, "sliding_window": 16}
GEMMA3 = GEMMA | {"num_hidden_layers": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
GEMMA4 = GEMMA | {
    "layer_types": [LOCAL, GLOBAL, LOCAL, GLOBAL],
    "global_head_dim": 64,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCABULARY,
    "rope_parameters": {
        GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        LOCAL: {"rope_type": "default", "rope_theta": 1e4},
    },
}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2}
GEMMA4_VIT = VIT | {"patch_size": 16, "pooling_kernel_size": 3, "head_dim": 32, "num_key_value_heads": 2}
GEMMA4_VIT |= {"position_embedding_size": 256}
QWEN_VIT = {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64}
QWEN_VIT |= {"spatial_merge_size": 2, "temporal_patch_size": 2}
QWEN3_VIT = QWEN_VIT | {"in_channels": 3, "patch_size": 16, "num_position_embeddings": 64}
QWEN3_VL = TEXT | {"head_dim": 128, "rope_theta": 5e6}
QWEN3_VL["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
DELTA_NET = TEXT | {"full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 16}
DELTA_NET |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"head_dim": 64, "shared_expert_intermediate_size": 32}
QWEN35 = DELTA_NET | {"mtp_num_hidden_layers": 1}
QWEN35["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
QWEN35["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
MINISTRAL = TEXT | {"rope_parameters": YARN | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0}}
MINISTRAL["rope_parameters"] |= {"llama_4_scaling_beta": 0.1}
PIXTRAL = VIT | {"model_type": "pixtral", "image_size": 1540, "patch_size": 14, "head_dim": 32}
PIXTRAL |= {"num_channels": 3, "rope_theta": 1e4, "hidden_act": "silu"}
LFM2 = NARROW | {"layer_types": ["conv", GLOBAL, "conv", GLOBAL], "conv_L_cache": 3, "norm_eps": 1e-5}
LFM2 |= {"rope_theta": 1e6, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": True}
NEMOTRON = TEXT | {"layer_norm_epsilon": 1e-5, "conv_kernel": 4, "ssm_state_size": 16, "n_groups": 2}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "chunk_size": 16, "use_mamba_kernels": False}


def _config(architecture, model_type, fields=(), **more):
    return {"architectures": [architecture], "model_type": model_type, **dict(fields), **more}


def _with_tower(name, model_type, text, vision, **more):
    return _config(
        f"{name}ForConditionalGeneration", model_type, text_config=text, vision_config=vision, **more
    )


def _mistral3(text):
    more = {"spatial_merge_size": 2, "multimodal_projector_bias": False, "tie_word_embeddings": False}
    return _with_tower("Mistral3", "mistral3", text, PIXTRAL, **more)


NEMOTRON3 = _config("NemotronHForCausalLM", "nemotron_h", NEMOTRON | ROUTED, hybrid_override_pattern="ME*E")
NEMOTRON3["moe_shared_expert_intermediate_size"] = 64
OCR_TEXT = NARROW | ROUTED | {"num_key_value_heads": 4, "n_shared_experts": 2, "routed_scaling_factor": 1.0}
OCR_TEXT |= {"norm_topk_prob": False, "scoring_func": "softmax", "topk_method": "greedy", "use_mla": False}
OCR_TEXT |= {
    "qk_rope_head_dim": 0,
    "qk_nope_head_dim": 0,
    "v_head_dim": 0,
    "kv_lora_rank": None,
    "q_lora_rank": None,
}
OCR_VISION = {
    "encoder_config": VIT | {"num_hidden_layers": 4},
    "sam_config": VIT
    | {"mlp_dim": 96, "global_attn_indexes": [2], "output_channels": 16, "downsample_channels": [32, 64]},
}

BUILT_AS = {
    "deepseek-ocr": _with_tower(
        "UnlimitedOcr",
        "unlimited_ocr",
        OCR_TEXT | {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
        OCR_VISION,
    ),
    "nemotron3-omni": NEMOTRON3,
}
"""Where `transformers` has no class of the published name, one with the same text model."""

CONFIGS = {
    "gemma3": _with_tower(
        "Gemma3",
        "gemma3",
        GEMMA3 | {"max_position_embeddings": 131072, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        VIT | {"image_size": 112, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
        num_attention_heads=4,
        num_key_value_heads=2,
    ),
    "gemma3-text": _config("Gemma3ForCausalLM", "gemma3_text", GEMMA3, sliding_window_pattern=6),
    "gemma3n": _config(
        "Gemma3nForConditionalGeneration",
        "gemma3n",
        text_config=GEMMA3
        | {
            "intermediate_size": 1024,
            "num_hidden_layers": 25,
            "layer_types": ([LOCAL] * 4 + [GLOBAL]) * 5,
            "num_kv_shared_layers": 5,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": VOCABULARY - 32,
            "laurel_rank": 64,
            "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15,
            "altup_num_inputs": 4,
            "altup_active_idx": 0,
            "altup_correct_scale": True,
            "final_logit_softcapping": 30.0,
        },
    ),
    "gemma4": _with_tower(
        "Gemma4",
        "gemma4",
        GEMMA4_SMALL,
        GEMMA4_VIT | {"use_clipped_linears": True},
        audio_config=None,
    ),
    "gemma4-text": _config("Gemma4ForCausalLM", "gemma4", text_config=GEMMA4_SMALL),
    "gemma4-moe": _with_tower(
        "Gemma4",
        "gemma4",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
        GEMMA4_VIT | {"standardize": True},
        audio_config=None,
    ),
    "gpt-oss": _config(
        "GptOssForCausalLM",
        "gpt_oss",
        TEXT,
        head_dim=64,
        intermediate_size=64,
        num_local_experts=4,
        experts_per_token=2,
        num_experts_per_tok=2,
        sliding_window=16,
        rope_theta=150000,
        initial_context_length=4096,
        rms_norm_eps=1e-5,
        max_position_embeddings=131072,
        rope_scaling=YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    ),
    "qwen2.5-vl": _config(
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
        NARROW,
        rope_theta=1e6,
        rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]},
        vision_config=QWEN_VIT
        | {"in_chans": 3, "patch_size": 14, "window_size": 112, "fullatt_block_indexes": [2]},
    ),
    "qwen3-vl": _with_tower(
        "Qwen3VL", "qwen3_vl", QWEN3_VL, QWEN3_VIT | {"depth": 3, "deepstack_visual_indexes": [1, 2]}
    ),
    "qwen3-vl-moe": _with_tower(
        "Qwen3VLMoe",
        "qwen3_vl_moe",
        QWEN3_VL | EXPERTS | {"moe_intermediate_size": 96},
        QWEN3_VIT | {"deepstack_visual_indexes": [1]},
    ),
    "qwen3.5": _with_tower("Qwen3_5", "qwen3_5", QWEN35, QWEN3_VIT | {"deepstack_visual_indexes": []}),
    "qwen3.5-moe": _with_tower(
        "Qwen3_5Moe", "qwen3_5_moe", QWEN35 | EXPERTS, QWEN3_VIT | {"deepstack_visual_indexes": []}
    ),
    "qwen3-next": _config(
        "Qwen3NextForCausalLM", "qwen3_next", DELTA_NET | EXPERTS, rope_theta=1e7, partial_rotary_factor=0.25
    ),
    "ministral3": _mistral3(MINISTRAL | {"model_type": "ministral3"}),
    "ministral3-text": _config("Ministral3ForCausalLM", "ministral3", MINISTRAL),
    "mistral-small": _mistral3(TEXT | {"model_type": "mistral", "rope_theta": 1e9, "sliding_window": None}),
    "llama3.2-vision": _with_tower(
        "Mllama",
        "mllama",
        NARROW | {"cross_attention_layers": [1], "rope_theta": 5e5},
        VIT
        | {
            "attention_heads": 2,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 128,
            "image_size": 28,
        },
    ),
    "llama4": _with_tower(
        "Llama4",
        "llama4",
        NARROW
        | {
            "num_local_experts": 4,
            "num_experts_per_tok": 1,
            "interleave_moe_layer_step": 1,
            "intermediate_size_mlp": 96,
            "use_qk_norm": True,
            "attention_chunk_size": 8192,
            "rope_theta": 5e5,
        },
        VIT
        | {
            "intermediate_size": 256,
            "image_size": 56,
            "patch_size": 14,
            "pixel_shuffle_ratio": 0.5,
            "norm_eps": 1e-5,
            "projector_input_dim": 128,
            "projector_output_dim": 128,
            "vision_output_dim": 128,
            "rope_theta": 1e4,
        },
    ),
    "olmo3": _config(
        "Olmo3ForCausalLM",
        "olmo3",
        NARROW,
        layer_types=[LOCAL] * 3 + [GLOBAL],
        sliding_window=16,
        rope_theta=5e5,
        rope_scaling=YARN | {"attention_factor": 1.2079441541679836},
    ),
    "laguna": _config(
        "LagunaForCausalLM",
        "laguna",
        TEXT | EXPERTS,
        layer_types=[GLOBAL] + [LOCAL] * 3,
        sliding_window=16,
        gating=True,
        num_attention_heads_per_layer=[4, 6, 6, 6],
        mlp_layer_types=["dense"] + ["sparse"] * 3,
        shared_expert_intermediate_size=32,
        moe_routed_scaling_factor=2.5,
        partial_rotary_factor=0.5,
        rope_parameters={
            GLOBAL: YARN
            | {"rope_theta": 5e5, "partial_rotary_factor": 0.5, "beta_fast": 64.0, "attention_factor": 1.0},
            LOCAL: {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
        },
    ),
    "lfm2": _config("Lfm2ForCausalLM", "lfm2", LFM2),
    "lfm2-moe": _config(
        "Lfm2MoeForCausalLM", "lfm2_moe", LFM2 | EXPERTS, num_dense_layers=1, use_expert_bias=True
    ),
    "lfm2-vl": _with_tower(
        "Lfm2Vl",
        "lfm2_vl",
        LFM2 | {"model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"]},
        VIT
        | {
            "model_type": "siglip2_vision_model",
            "patch_size": 16,
            "num_patches": 256,
            "vision_use_head": False,
        },
        projector_hidden_size=96,
        downsample_factor=2,
        projector_use_layernorm=True,
    ),
    "nemotron-h": _config("NemotronHForCausalLM", "nemotron_h", NEMOTRON, hybrid_override_pattern="M-*-"),
    "nemotron3": NEMOTRON3 | {"moe_latent_size": 32, "num_nextn_predict_layers": 1},
    "glm-4.7-flash": _config("Glm4MoeLiteForCausalLM", "glm4_moe_lite", MLA),
    "glm-ocr": _with_tower(
        "GlmOcr",
        "glm_ocr",
        TEXT
        | {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 6, 6],
                "partial_rotary_factor": 1.0,
            }
        },
        QWEN_VIT | {"patch_size": 14, "image_size": 336, "rms_norm_eps": 1e-5},
    ),
    "deepseek-ocr": _config(
        "DeepseekOCRForCausalLM",
        "deepseek_vl_v2",
        OCR_TEXT,
        language_config=OCR_TEXT,
        vision_config={
            "image_size": 1024,
            "width": {
                "clip-l-14-224": {"heads": 2, "image_size": 224, "layers": 4, "patch_size": 14, "width": 64},
                "sam_vit_b": {"global_attn_indexes": [2], "heads": 2, "layers": 3, "width": 64},
            },
        },
    ),
    "nemotron3-omni": _config(
        "NemotronH_Nano_Omni_Reasoning_V3",
        "NemotronH_Nano_Omni_Reasoning_V3",
        llm_config=NEMOTRON3,
        vision_config={"patch_size": 16},
        force_image_size=512,
        patch_size=16,
        downsample_ratio=0.5,
    ),
    "deepseek3": _config(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        MLA,
        scoring_func="sigmoid",
        rope_scaling=YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "llama": _config("LlamaForCausalLM", "llama", NARROW, rope_theta=5e5),
    "mixtral": _config(
        "MixtralForCausalLM", "mixtral", NARROW, rope_theta=1e6, num_local_experts=4, num_experts_per_tok=2
    ),
    "gemma": _config("GemmaForCausalLM", "gemma", GEMMA),
    "gemma2": _config(
        "Gemma2ForCausalLM", "gemma2", GEMMA, attn_logit_softcapping=50.0, final_logit_softcapping=30.0
    ),
    "phi3": _config("Phi3ForCausalLM", "phi3", NARROW, rope_theta=1e4, original_max_position_embeddings=4096),
    "qwen2": _config("Qwen2ForCausalLM", "qwen2", NARROW, rope_theta=1e6),
    "command-r": _config(
        "CohereForCausalLM",
        "cohere",
        NARROW,
        rope_theta=1e4,
        layer_norm_eps=1e-5,
        logit_scale=0.5,
        tie_word_embeddings=True,
    ),
}

BUILT_AS["gemma3n"] = _config("Gemma3nForCausalLM", "gemma3n_text", CONFIGS["gemma3n"]["text_config"])
BUILT_AS["gemma4-text"] = _config("Gemma4ForCausalLM", "gemma4_text", GEMMA4_SMALL)
SEEING = [name for name, config in CONFIGS.items() if "vision_config" in config]
SEEING = [name for name in SEEING if name not in ("llama3.2-vision", "nemotron3-omni")]

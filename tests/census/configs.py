"""A tiny config of any model type, from its default one."""

import inspect

import torch
import transformers

from tests.support import tiny

MOST_WEIGHTS = 100_000_000
_BY_SIZE = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim projection_dim lru_width "
    "out_hidden_size attention_hidden_size",
    64: "intermediate_size ffn_dim d_ff dff n_inner ffn_hidden_size encoder_ffn_dim decoder_ffn_dim d_inner dim_ff "
    "dense_intermediate_size intermediate_size_mlp mlp_dim mamba_d_ssm",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank mamba_d_head mamba_head_dim "
    "chunk_size mamba_chunk_size sliding_window global_head_dim",
    8: "head_dim d_kv d_head dim_head kv_channels rotary_dim v_head_dim qk_rope_head_dim qk_nope_head_dim state_size "
    "mamba_d_state ssm_state_size linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input index_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads mamba_n_heads mamba_num_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k linear_num_key_heads encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers n_shared_experts",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size",
}
SIZES = {name: size for size, names in _BY_SIZE.items() for name in names.split()}
TOKENS = {"pad_token_id": tiny.PAD, "eos_token_id": tiny.EOS, "bos_token_id": 2, "decoder_start_token_id": 2}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
NOISE = ("drop", "jitter", "noise")
# A default of None or 0 turns these off.
_OPTIONAL = ("sliding_window", "q_lora_rank", "hidden_size_per_layer_input", "num_dense_layers", "mamba_d_ssm")
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
# What the rules below cannot know: defaults that are unset, and sizes that must agree with others.
SPECIAL = {
    **dict.fromkeys(
        ["qwen2_vl_text", "qwen2_5_vl_text", "glm4v_text", "glm_ocr_text", "paddleocr_vl_text"], _THREE_AXES
    ),
    "glm4v_moe_text": _THREE_AXES | {"head_dim": 16},
    "ernie4_5_vl_moe_text": {"rope_parameters": _THREE_AXES["rope_parameters"] | {"mrope_section": [1, 1, 2]}},
    "hunyuan_vl_text": _THREE_AXES,
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 32},
    },
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 64},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "longcat_flash": {"head_dim": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES["rope_parameters"]}},
    "dory": {"num_hidden_layers": 6, "layer_types": ["full_attention", "mlp"] * 3}
    | {f"n_{part}_layers": 2 for part in ("input", "recurrent", "output")},
    "kolibri1_1": {"kv_source_layers": [0, 1, 2], "index_layers": [2], "head_dim": 16},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "attention_head_size": 8},
    "step3p5": {"sliding_window": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 64,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def settings(default):
    """The arguments that make this config small and quiet. It keeps one layer of each of its types."""
    known = {name: value for name, value in default.to_dict().items() if name in _arguments(type(default))}
    found = {name: SIZES[name] for name, value in known.items() if name in SIZES and not isinstance(value, list)}
    found = {name: size for name, size in found.items() if known[name] or name not in _OPTIONAL}
    found |= {name: value for name, value in TOKENS.items() if name in known}
    found |= {"decoder_start_token_id": 2} if default.is_encoder_decoder else {}
    found |= {name: 0.0 for name, x in known.items() if type(x) is float and any(word in name for word in NOISE)}
    if depth := next((name for name in DEPTHS if type(known.get(name)) is int), None):
        lists = {name: x for name, x in known.items() if isinstance(x, list) and len(x) == known[depth] > 4}
        types = list(zip(*(x for name, x in lists.items() if "type" in name), strict=True))
        kept = sorted({0, 1, *map(types.index, types)})[:4]
        found |= {depth: len(kept)} | {name: [x[index] for index in kept] for name, x in lists.items()}
        if "attn_layer_period" in known:
            found |= {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2}
        for name in known.keys() & {"attn_layer_indices", "full_attn_idxs"}:
            found[name] = [1]
        if set(found.get("layer_types") or ()) == {"linear_attention"} and "num_attention_heads" in known:
            found["layer_types"][-1] = "full_attention"  # stock's cache needs one layer that attends
    if "qk_rope_head_dim" in found:
        found.pop("head_dim", None)
    elif found.get("num_key_value_heads") and known["num_key_value_heads"] != known.get("num_attention_heads"):
        found["num_key_value_heads"] = 2
    if "mamba" in default.model_type and "num_heads" in found:
        found["head_dim"] = 16
    if isinstance(rope := known.get("rope_parameters"), dict) and "mrope_section" in rope:
        found["rope_parameters"] = rope | {"mrope_section": [2, 1, 1]}
    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            found[name] = settings(part) | ({"model_type": part.model_type} if part.model_type else {})
    return found | SPECIAL.get(default.model_type, {})


def _arguments(cls):
    return inspect.signature(cls.__init__).parameters.keys() | getattr(cls, "__dataclass_fields__", {}).keys()


def make_model(head, model_type):
    default = transformers.AutoConfig.for_model(model_type)
    is_decoder = {"is_decoder": True} if head == "CausalLM" and hasattr(default, "is_decoder") else {}
    auto = getattr(transformers, f"AutoModelFor{head}")

    def build():
        return auto.from_config(type(default)(**settings(default) | is_decoder), dtype=torch.float32)

    with torch.device("meta"):
        if (size := sum(weight.numel() for weight in build().parameters())) > MOST_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    return build()

"""What we know of a model, as far as padding its inputs goes."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from neuron_hf.model.architecture import FAMILIES

# Padding on the right changes nothing before it in these. Each is tested against its own unpadded run.
DECODERS = FAMILIES | frozenset(
    {"bloom", "cohere", "cohere2", "falcon", "glm4", "gpt_bigcode", "gpt_neox", "olmo", "olmo3", "opt", "phi"}
    | {"stablelm", "starcoder2", "falcon_mamba", "mamba", "mamba2", "lfm2", "qwen3_5_text", "qwen3_next", "qwen2_vl"}
)
ENCODERS = frozenset({"albert", "bert", "deberta-v2", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"})
LIBRARIES = frozenset({"torch", "transformers", "accelerate", "peft", "trl", "neuron_hf"})

Head = Literal["next token", "token", "sequence"]
_HEADS: dict[str, Head] = {
    "ForCausalLM": "next token",
    "LMHeadModel": "next token",
    "ForConditionalGeneration": "next token",
    "ForMaskedLM": "token",
    "ForTokenClassification": "token",
    "ForSequenceClassification": "sequence",
}


@dataclass(frozen=True)
class Traits:
    refusal: str | None  # why none of its inputs may be padded
    head: Head = "next token"
    is_decoder: bool = True
    config: Any = None  # of its text model

    @property
    def limit(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    @property
    def pad_token(self) -> int | None:
        token = getattr(self.config, "pad_token_id", None)
        return token if token is not None and 0 <= token < self.config.vocab_size else None

    def returns(self, option: str, call: Any) -> bool:
        """Whether an option such as `output_router_logits` is on for a call with these arguments."""
        given = call.get(option)
        return bool(getattr(self.config, option, False) if given is None else given)


def core(model: Any) -> Any:
    """The model under the wrappers of compile, DDP, FSDP and PEFT."""
    while True:
        if "_orig_mod" in model._modules:
            model = model._orig_mod
        elif type(model).__name__ in ("DistributedDataParallel", "FullyShardedDataParallel"):
            model = model.module
        else:
            return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_from_libraries(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in LIBRARIES


def traits_of(model: Any) -> Traits:
    inner = core(model)
    name = type(inner).__name__
    if part := foreign_part(model):
        return Traits(f"{part} is custom model code")
    kind = getattr(getattr(inner, "config", None), "model_type", name)
    if kind not in DECODERS | ENCODERS:
        return Traits(f"we have not shown that the `{kind}` architecture ignores padding")
    head = next((head for suffix, head in _HEADS.items() if name.endswith(suffix)), None)
    config = inner.config.get_text_config()
    if head is None or (head == "next token" and kind in ENCODERS):
        return Traits(f"we have not shown that {name} ignores padding")
    if kind == "deberta-v2" and head != "sequence":
        return Traits("DeBERTa's outputs at a row's pads depend on the padded length")
    if reason := _length_dependence(model, config):
        return Traits(reason)
    return Traits(None, head, kind in DECODERS, config)


def foreign_part(model: nn.Module) -> str | None:
    """The name of a module, hook or loss in the model that the script has supplied."""
    for module in model.modules():
        own = [vars(module).get(name) for name in ("forward", "_loss_function")]
        # FSDP2 derives a class of its own from each module's.
        cls = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.distributed"))
        for part in (cls, *module._forward_hooks.values(), *module._forward_pre_hooks.values(), *own):
            part = getattr(part, "func", part)
            if part is not None and not is_from_libraries(part):
                return getattr(part, "__name__", type(part).__name__)
    return None


def has_dynamic_rope(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    groups = (rope, *(value for value in rope.values() if isinstance(value, dict)))
    return any(group.get("rope_type") in ("dynamic", "longrope") for group in groups)


def _length_dependence(model: nn.Module, config: Any) -> str | None:
    if has_dynamic_rope(config):
        return "the model's rotary embeddings depend on the padded length"
    if getattr(config, "is_causal", None) is False or getattr(config, "use_bidirectional_attention", False):
        return "the decoder attends in both directions"
    if getattr(config, "conv_kernel_size", 0) and config.model_type == "deberta-v2":
        return "the model's convolution reads past the end of a row"
    for module in model.modules():
        for adapter in vars(module).get("peft_config", {}).values():
            if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
                return f"{type(adapter).__name__} depends on where a token stands in its row"
    return None

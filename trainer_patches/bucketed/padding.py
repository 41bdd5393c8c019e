"""Pads a host batch on the right and at the bottom, and says when that could change a result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuron_hf.model.architecture import FAMILIES
from neuron_hf.trainer_patches.bucketed.models import Traits

IGNORED = -100
Batch = Mapping[str, Any]

# The value that each per-token key is filled with. The model names its own pad token.
_FILLS = {
    **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "position_ids"), 0),
    **dict.fromkeys(("completion_mask", "KL_input_ids", "KL_attention_mask", "KL_completion_mask", "seq_idx"), 0),
    **dict.fromkeys(("labels", "shift_labels"), IGNORED),
}
_SCORED = {"": ("labels", "shift_labels", "completion_mask"), "KL_": ("KL_completion_mask",)}
PER_EXAMPLE = frozenset({"label", "margin", "ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps"})
IMAGES = frozenset({"pixel_values", "image_grid_thw"})
PACKING = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"})
_SWITCHES = frozenset(
    {"use_cache", "return_dict", "output_hidden_states", "output_router_logits"}
    | {"num_items_in_batch", "fused_lm_head", "router_aux_loss_coef"}
)
_KNOWN = _FILLS.keys() | PER_EXAMPLE | IMAGES | PACKING | _SWITCHES


class Size(NamedTuple):
    rows: int
    length: int


def size_of(batch: Any) -> Size | None:
    """None unless it is a batch of token ids."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
        return None
    other = batch.get("KL_input_ids")
    return Size(len(ids), max(ids.shape[1], other.shape[1] if isinstance(other, Tensor) else 0))


def per_token_keys(batch: Batch, traits: Traits) -> list[str]:
    pooled = traits.head == "sequence"
    return [key for key in _FILLS if batch.get(key) is not None and not (pooled and key == "labels")]


def refusal(batch: Batch, traits: Traits) -> str | None:
    """Why this batch may get neither columns nor rows. It looks at no value, so the batch may be on the device."""
    if traits.refusal:
        return traits.refusal
    if unknown := sorted(key for key, value in batch.items() if key not in _KNOWN and value is not None):
        return f"we do not know how to pad `{unknown[0]}`"
    for key in per_token_keys(batch, traits):
        ids = batch.get("KL_input_ids" if key.startswith("KL_") else "input_ids")
        if not isinstance(batch[key], Tensor) or batch[key].shape != getattr(ids, "shape", None):
            return f"`{key}` does not hold one value for each token"
        if key.endswith("labels") and batch[key].is_floating_point():
            return f"`{key}` holds no class numbers"
    if batch.get("attention_mask") is None and traits.returns("output_router_logits", batch):
        return "without an attention mask, the experts' balancing loss would count the padding"
    if traits.returns("output_attentions", batch):
        return "the model returns its attention weights"
    return None


def column_refusal(batch: Batch, traits: Traits) -> str | None:
    mask = batch.get("attention_mask")
    if mask is None and not traits.is_decoder:
        return "without an attention mask, an encoder would attend to the padding"
    if traits.head == "sequence" and traits.is_decoder and traits.pad_token is None:
        return "the model has no `pad_token_id` by which to find the end of a row"
    if not PACKING.isdisjoint(batch) and len(batch["input_ids"]) > 1:
        return "the batch has several packed rows"
    if mask is not None and traits.config._attn_implementation == "eager" and not mask[:, 0].all():
        return "in eager attention a pad on the left attends to every position, and it predicts the first token"
    return None


def row_refusal(batch: Batch, traits: Traits) -> str | None:
    if not (PER_EXAMPLE.isdisjoint(batch) and PACKING.isdisjoint(batch)):
        return "the batch holds values that no added row could have"
    labels = batch.get("labels")
    if traits.head == "sequence" and labels is not None:
        is_classes = isinstance(labels, Tensor) and labels.dtype == torch.long and labels.numel() == len(labels)
        problem = traits.config.problem_type or "single_label_classification"
        if not is_classes or problem != "single_label_classification" or traits.config.num_labels == 1:
            return "a regression or multi-label loss ignores no row"
    return None


def mask_is_idle(batch: Batch, traits: Traits) -> bool:
    """Whether a stock loss is the same without the attention mask. The flash kernel takes none.

    It is when causal attention alone hides the padding, and the loss reads no output at a pad.
    """
    if traits.head != "next token" or traits.config.model_type not in FAMILIES or "position_ids" in batch:
        return False
    if getattr(traits.config, "num_experts_per_tok", None) or batch.get("attention_mask") is None:
        return False  # the balancing loss reads the mask
    for group in ("", "KL_") if "KL_attention_mask" in batch else ("",):
        real = batch[f"{group}attention_mask"].bool()
        scored = [batch[key] != _FILLS[key] for key in _SCORED[group] if batch.get(key) is not None]
        if not scored or (real[:, 1:] & ~real[:, :-1]).any() or any((part & ~real).any() for part in scored):
            return False
    return True


def padded(batch: Batch, traits: Traits, size: Size) -> dict[str, Any]:
    """The caller has asked the refusals above. Values that need no padding are passed on as they are."""
    result = dict(batch)
    rows, length = batch["input_ids"].shape
    for key in per_token_keys(batch, traits):
        fill = (traits.pad_token or 0) if key.endswith("input_ids") else _FILLS[key]
        result[key] = batch[key].new_full(size, fill)
        result[key][:rows, : batch[key].shape[1]] = batch[key]
        # An encoder or a pooled head may divide by a row's length, so their added rows are not empty.
        if fill != IGNORED and not (traits.is_decoder and traits.head == "next token"):
            result[key][rows:] = result[key][0]
    if traits.head == "sequence" and size.rows > rows and (labels := batch.get("labels")) is not None:
        result["labels"] = torch.cat([labels, labels.new_full((size.rows - rows, *labels.shape[1:]), IGNORED)])
    if size.length > length:
        _add_padding_as_a_sequence(result, length, size.length)
    return result


def _add_padding_as_a_sequence(batch: dict[str, Any], start: int, stop: int) -> None:
    """Packed samples are told apart by their positions, and only while there is no mask, so none is ever added."""
    if batch.get("position_ids") is not None:
        batch["position_ids"][:, start:] = torch.arange(stop - start)
    if batch.get("seq_idx") is not None:
        batch["seq_idx"][:, start:] = batch["seq_idx"].max() + 1
    for side in "qk":
        if (ends := batch.get(f"cu_seq_lens_{side}")) is not None:
            batch[f"cu_seq_lens_{side}"] = torch.cat([ends, ends.new_tensor([stop])])
        if batch.get(f"max_length_{side}") is not None:
            batch[f"max_length_{side}"] = max(batch[f"max_length_{side}"], stop - start)

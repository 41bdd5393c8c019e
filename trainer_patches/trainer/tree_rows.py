"""Answers a model call on one of TRL's trees of tokens from ordinary rows, one for each path from a root to a leaf.

Any model and either layout can run those, and the packed layout shares their prefixes again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from neuron_hf.backend import DEVICE
from neuron_hf.model import wrappers
from neuron_hf.model.precision import mixed_precision
from neuron_hf.training import calls
from neuron_hf.training.scorer import IGNORED

Arguments = dict[str, Any]


class _Rows(NamedTuple):
    nodes: Tensor  # [rows, width] the tree's token in each cell, and -1 in the padding
    cells: tuple[Tensor, Tensor]  # the row and the column of the one cell that stands for each of the tree's tokens

    @classmethod
    def of(cls, tree: Arguments) -> "_Rows":
        paths = tree["tree_kv_index"].cpu().split(tree["tree_cu_seqlens_k"].cpu().diff().tolist())
        parents = set(tree["tree_segment_parents"].tolist())
        leaves = [path for segment, path in enumerate(paths) if segment not in parents]
        nodes = pad_sequence(leaves, batch_first=True, padding_value=-1)
        cells = torch.empty(2, int(nodes.max()) + 1, dtype=torch.long)
        for row, path in enumerate(leaves):
            cells[0, path], cells[1, path] = row, torch.arange(len(path))
        return cls(nodes, (cells[0], cells[1]))

    def unfolded(self, value: object) -> object:
        is_per_token = isinstance(value, Tensor) and value.shape[:2] == (1, len(self.cells[0]))
        return value[0][self.nodes.clamp(min=0)] if is_per_token else value  # type: ignore[index]

    def folded(self, value: object) -> object:
        is_per_token = isinstance(value, Tensor) and value.shape[:2] == self.nodes.shape
        return value[self.cells][None] if is_per_token else value  # type: ignore[index]


def install(model: nn.Module) -> None:
    """Hooks, so that a subclass's own loss is served too, and the boundary sees the rows only."""
    core, hooks = wrappers.core(model), _Hooks()
    # FlashAttention applies a soft-cap, and SDPA would drop it. None picks SDPA wherever the model has it.
    capped = getattr(core.config.get_text_config(), "attn_logit_softcapping", None)
    core.set_attn_implementation(core.get_correct_attn_implementation("eager" if capped else None))
    model.register_forward_pre_hook(hooks.unfold, with_kwargs=True)
    model.register_forward_hook(hooks.fold, with_kwargs=True)


class _Hooks:
    """Between the two, they hold the call that is under way."""

    def __init__(self) -> None:
        self._call: tuple[_Rows, bool] | None = None

    def unfold(self, model: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> tuple[object, Arguments] | None:
        self._call = None
        if "tree_kv_index" not in kwargs:
            return None
        rows = _Rows.of(kwargs)
        given = {name: rows.unfolded(x) for name, x in kwargs.items() if not name.startswith(("tree_", "position_ids"))}
        args = tuple(map(rows.unfolded, args))
        device = kwargs["tree_kv_index"].device
        given["attention_mask"] = (rows.nodes >= 0).long().to(device)
        if (labels := kwargs.get("shift_labels")) is not None:
            given["shift_labels"] = labels.new_full(rows.nodes.shape, IGNORED).index_put(rows.cells, labels[0])
        self._call = rows, bool(balances := given.get("output_router_logits"))
        return args, given | ({"output_router_logits": False} if balances else {})

    def fold(self, model: nn.Module, args: tuple[object, ...], kwargs: Arguments, output: ModelOutput) -> object:
        if self._call is None:
            return None
        (rows, balances), self._call = self._call, None
        folded = {name: rows.folded(value) for name, value in output.items()}
        if balances:
            dtype = mixed_precision(model)  # Accelerate's autocast has ended with the forward
            with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
                folded["aux_loss"] = _balancing_loss(wrappers.core(model), rows, kwargs)
        return type(output)(**folded)


def _balancing_loss(model: PreTrainedModel, rows: _Rows, given: Arguments) -> Tensor:
    """A shared token counts once in a tree, and the rows' own loss would count it for each. So it takes a pass more."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    tokens = {name: given[name] for name in ("input_ids", "attention_mask")}
    with calls.real_tokens_only(model):
        routers = model.base_model(**tokens, output_router_logits=True, use_cache=False).router_logits
    if not routers:
        return torch.zeros(())
    once = tuple(logits[rows.cells[0] * rows.nodes.size(1) + rows.cells[1]] for logits in routers)
    return load_balancing_loss_func(once, once[0].size(-1), model.config.get_text_config().num_experts_per_tok)

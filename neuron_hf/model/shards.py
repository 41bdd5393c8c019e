"""Reading a sharded model, whoever sharded it. FSDP2 cuts rows, and tensor parallelism uses the mesh axis "tp"."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TP = "tp"
_TP_STYLES = frozenset({"colwise", "rowwise", "replicated_with_grad_allreduce", "embedding_rowwise"})


def is_sharded(module: nn.Module) -> bool:
    return any(isinstance(part, FSDPModule) for part in module.modules()) or any(
        isinstance(weight, DTensor) for weight in module.parameters()
    )


def own_class(module: nn.Module) -> type:
    """FSDP2 derives a class of its own from each module's."""
    return next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule))


def tp_size(model: PreTrainedModel) -> int:
    """How many ranks share a batch, under Transformers' tensor parallelism."""
    return getattr(model, "_tp_size", None) or 1


def tensor_mesh(weight: object) -> Any | None:
    """The ranks over which tensor parallelism spreads or repeats this weight."""
    if isinstance(weight, DTensor) and TP in _axes(weight):
        return weight.device_mesh[TP] if weight.device_mesh.ndim > 1 else weight.device_mesh
    return None


def split_dimension(weight: object) -> int | None:
    """The dimension that tensor parallelism cuts."""
    if not (isinstance(weight, DTensor) and TP in _axes(weight)):
        return None
    placement: Any = weight.placements[_axes(weight).index(TP)]
    return placement.dim % weight.ndim if placement.is_shard() else None


def split_size(module: nn.Module) -> int:
    """Over how many ranks tensor parallelism spreads the module's weights, whoever set it up."""
    return max((mesh.size() for mesh in map(tensor_mesh, module.parameters()) if mesh is not None), default=1)


def tp_obstacle(model: PreTrainedModel) -> str | None:
    """Why this model's tensor parallelism cannot run on plain tensors."""
    if tp_size(model) == 1:
        return "its weights were split by other code than Transformers'" if split_size(model) > 1 else None
    plan = {name: style for name, style in model.tp_plan.items() if name != "lm_head"}
    if others := sorted(set(plan.values()) - _TP_STYLES):
        return f"its tensor-parallel plan uses {others}"
    for part in (model.get_input_embeddings(), model.get_output_embeddings()):
        if part is not None and not isinstance(part, nn.Embedding | nn.Linear):
            return "its embedding or head has an adapter under tensor parallelism"
    for config in getattr(model, "peft_config", {}).values():
        if type(config).__name__ != "LoraConfig" or config.use_dora or config.lora_bias:
            return "only plain LoRA is split for tensor parallelism"
    return None


def own_range(size: int, rank: int, ranks: int) -> range:
    """One rank's part of a dimension, as `torch.chunk` cuts it."""
    step = -(-size // ranks)
    return range(min(rank * step, size), min((rank + 1) * step, size))


def is_fsdp_shard(weight: object) -> bool:
    return isinstance(weight, DTensor) and any(axis != TP for axis in _axes(weight))


def local(weight: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """This rank's part under tensor parallelism, as a plain tensor.

    What FSDP2 has not gathered is gathered here, in `dtype` and with no gradient. Then all ranks must call.
    """
    if not isinstance(weight, DTensor):
        return weight
    if not is_fsdp_shard(weight):
        return weight.to_local()
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "A trained weight is still sharded where it is used, so it would get no gradient. Add copies such as "
            "`modules_to_save` before the model is sharded, and shard the LM head in one unit with the final norm."
        )
    sizes = list(weight.shape)
    if (split := split_dimension(weight)) is not None:
        mesh: Any = tensor_mesh(weight)
        sizes[split] = len(own_range(sizes[split], mesh.get_local_rank(), mesh.size()))
    piece = weight.to_local().detach().to(dtype if dtype and weight.is_floating_point() else weight.dtype)
    for index, axis in enumerate(_axes(weight)):
        if axis != TP and (cut := getattr(weight.placements[index], "dim", None)) is not None:
            whole = _gather_rows(piece.transpose(0, cut), sizes[cut], weight.device_mesh.get_group(index))
            piece = whole.transpose(0, cut).contiguous()
    return piece


def _gather_rows(piece: torch.Tensor, rows: int, group: Any) -> torch.Tensor:
    step = -(-rows // group.size())
    if len(piece) < step:
        piece = torch.cat([piece, piece.new_zeros(step - len(piece), *piece.shape[1:])])
    whole = piece.new_empty(step * group.size(), *piece.shape[1:])
    dist.all_gather_single(whole, piece.contiguous(), group=group)
    return whole if len(whole) == rows else whole[:rows].clone()


def _axes(weight: DTensor) -> tuple[str | None, ...]:
    return weight.device_mesh.mesh_dim_names or (None,) * weight.device_mesh.ndim

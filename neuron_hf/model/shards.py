"""Reading a sharded model, whoever sharded it. FSDP2 cuts rows, and the mesh axes "tp" and "ep" split the work."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TP, EP = "tp", "ep"
_TP_STYLES = frozenset({"colwise", "rowwise", "replicated_with_grad_allreduce", "embedding_rowwise"})


def is_sharded(module: nn.Module) -> bool:
    return any(isinstance(part, FSDPModule) for part in module.modules()) or any(
        isinstance(weight, DTensor) for weight in module.parameters()
    )


def own_class(module: nn.Module) -> type:
    """FSDP2 derives a class of its own from each module's."""
    return next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule))


def tp_size(model: PreTrainedModel) -> int:
    """How many ranks share a batch, under Transformers' tensor parallelism and our context parallelism."""
    return getattr(model, "_tp_size", None) or 1


def cp_size(model: PreTrainedModel) -> int:
    """Into how many groups those fall that hold different tokens of it."""
    return vars(model).get("neuron_cp_size", 1)


def ep_size(model: PreTrainedModel) -> int:
    return getattr(getattr(model.config, "distributed_config", None), "ep_size", None) or 1


def expert_mesh(weight: object) -> Any | None:
    """The ranks over which expert parallelism spreads this stack of experts."""
    if isinstance(weight, DTensor) and EP in _axes(weight):
        return weight.device_mesh[EP] if weight.device_mesh.ndim > 1 else weight.device_mesh
    return None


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
    if tp_size(model) == cp_size(model):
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
    return isinstance(weight, DTensor) and any(axis not in (TP, EP) for axis in _axes(weight))


def stored(weight: torch.Tensor) -> torch.Tensor:
    """What this rank holds of it between steps."""
    return weight.to_local() if isinstance(weight, DTensor) else weight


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
    cut = Cut.of(weight)
    piece = cut.own_part(weight, dtype)
    every = piece.new_empty(len(piece) * cut.group.size(), *piece.shape[1:])
    dist.all_gather_single(every, piece, group=cut.group)
    return cut.joined(every).contiguous()


class Cut(NamedTuple):
    """How FSDP2 has cut a weight, or this rank's part of it under tensor parallelism."""

    shape: tuple[int, ...]  # when it is gathered
    dimension: int
    group: Any

    @classmethod
    def of(cls, weight: Any) -> Cut:
        sizes = list(weight.shape)
        if (split := split_dimension(weight)) is not None:
            mesh: Any = tensor_mesh(weight)
            sizes[split] = len(own_range(sizes[split], mesh.get_local_rank(), mesh.size()))
        cuts = [
            (index, getattr(weight.placements[index], "dim", None)) for index, x in enumerate(_axes(weight)) if x != TP
        ]
        index, dimension = next((cut for cut in cuts if cut[1] is not None), (cuts[-1][0], 0))
        return cls(tuple(sizes), dimension or 0, weight.device_mesh.get_group(index))

    def own_part(self, weight: Any, dtype: torch.dtype | None) -> torch.Tensor:
        """With the cut dimension first, and as long as on the other ranks."""
        piece = weight.to_local().detach().to(dtype if dtype and weight.is_floating_point() else weight.dtype)
        piece, step = piece.transpose(0, self.dimension), -(-self.shape[self.dimension] // self.group.size())
        if len(piece) < step:
            piece = torch.cat([piece, piece.new_zeros(step - len(piece), *piece.shape[1:])])
        return piece.contiguous()

    def joined(self, every: torch.Tensor) -> torch.Tensor:
        return every[: self.shape[self.dimension]].transpose(0, self.dimension)


def _axes(weight: DTensor) -> tuple[str | None, ...]:
    return weight.device_mesh.mesh_dim_names or (None,) * weight.device_mesh.ndim

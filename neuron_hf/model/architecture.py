"""What we need to know of a decoder in order to choose the layout of its tokens."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from neuron_hf.model import discovery, experts, inspection, shards
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.structure import Structure


@dataclass(frozen=True)
class Architecture:
    backbone: PreTrainedModel  # the text model, without the head or any tower
    structure: Structure
    tp_size: int = 1  # ranks that share the heads, under tensor parallelism
    cp_size: int = 1
    ep_size: int = 1

    def of(self, model: PreTrainedModel) -> "Architecture":
        """The same, for a copy of the model."""
        return replace(self, backbone=model.base_model.get_submodule(self.structure.decoder))

    @property
    def config(self) -> PreTrainedConfig:
        return self.backbone.config

    @cached_property
    def layers(self) -> tuple[GradientCheckpointingLayer, ...]:
        return tuple(self.backbone.get_submodule(self.structure.layers))

    @property
    def tail(self) -> tuple[nn.Module, ...]:
        return tuple(map(self.backbone.get_submodule, self.structure.tail))

    @property
    def position_axes(self) -> int:
        """Rotary positions that can place an image have a time, a height and a width."""
        return 3 if any(hasattr(part, "mrope_section") for part in self.backbone.children()) else 1

    @property
    def prefers_eager(self) -> bool:
        return self.config._attn_implementation == "eager"


def examine(model: PreTrainedModel, outermost: nn.Module | None = None, generates: bool = False) -> Architecture:
    """Raises `Unsupported`. `model` is a Transformers model with a head, and `outermost` the adapter around it."""
    if not isinstance(model, PreTrainedModel):
        raise Unsupported(f"{type(model).__name__} is no Transformers model")
    if change := inspection.change_in(outermost or model, generates=generates):
        raise Unsupported(change)
    _check_sharding(model)
    _check_options(model.config.get_text_config())
    structure = discovery.structure_of(shards.own_class(model), model.config)
    if any(structure.states) and not generates:
        raise Unsupported(f"{shards.own_class(model).__name__} cannot be packed: it has recurrent layers")
    architecture = Architecture(model.base_model.get_submodule(structure.decoder), structure)
    if discovery.own_scales(model) != structure.scales:
        raise Unsupported("the model scales its logits otherwise than its config says")
    if structure.decoder and isinstance(model.base_model, FSDPModule):
        raise Unsupported("FSDP shards the text model in one unit with its towers")
    discovery.check_causal(architecture.backbone)
    _check_layers(architecture.layers, architecture.config, structure)
    sizes = {"cp_size": shards.cp_size(model), "ep_size": shards.ep_size(model)}
    return replace(architecture, tp_size=shards.split_size(architecture.layers[0]), **sizes)  # type: ignore[arg-type]


def packs(config: PreTrainedConfig) -> bool:
    """Whether the causal LM of this config takes the packed layout, as Transformers builds it."""
    if config.get_text_config() is not config or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    try:
        return not any(discovery.structure_of(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config).states)
    except Unsupported:
        return False


def _check_sharding(model: PreTrainedModel) -> None:
    if reason := shards.tp_obstacle(model):
        raise Unsupported(f"{type(model).__name__} is split over ranks, and {reason}")
    layout = getattr(model.config, "distributed_config", None)
    if (getattr(layout, "pp_size", None) or 1) > 1:
        raise Unsupported("the model is loaded with `pp_size`")
    if shards.ep_size(model) > 1 and shards.tp_size(model) > shards.cp_size(model):
        raise Unsupported("the model is loaded with both `ep_size` and `tp_size`")
    if getattr(layout, "fsdp_cpu_offload", False):
        raise Unsupported("the model is loaded with `fsdp_cpu_offload`")


def _check_options(config: PreTrainedConfig) -> None:
    if config._attn_implementation not in ("sdpa", "eager"):
        raise Unsupported(f"attn_implementation is `{config._attn_implementation}`, not `sdpa` or `eager`")
    for option in ("add_cross_attention", "reorder_and_upcast_attn", "router_jitter_noise"):
        if getattr(config, option, False):
            raise Unsupported(f"the model sets `{option}`")


def _check_layers(layers: tuple[nn.Module, ...], config: PreTrainedConfig, structure: Structure) -> None:
    """Discovery saw the layers that the config describes, and these must still be those."""
    if len(layers) != len(structure.classes):
        raise Unsupported(f"the model has {len(layers)} layers, and its config says {len(structure.classes)}")
    for index, layer in enumerate(layers):
        if not isinstance(layer, GradientCheckpointingLayer):
            raise Unsupported(f"{type(layer).__name__} stands in the place of layer {index}")
        if not discovery.own_classes(layer) <= structure.classes[index]:
            raise Unsupported(f"layer {index} has other parts than its config describes")
        for part in layer.modules():
            state = vars(part)
            if part is not layer and not experts.are_stacked(part) and isinstance(part, FSDPModule):
                raise Unsupported("FSDP shards the parts of a layer one by one")
            if state.get("layer_idx") not in (None, index):
                raise Unsupported(f"layer {state['layer_idx']} has been moved to place {index}")
            if state.get("config", config)._attn_implementation != config._attn_implementation:
                raise Unsupported(f"layer {index} has another attn_implementation than the model")

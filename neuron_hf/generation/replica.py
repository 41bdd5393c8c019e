"""The model as one round of generation sees it: copies of its modules, with matrices cast once for the round."""

from typing import cast

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from neuron_hf.backend.regions import region
from neuron_hf.model import copies, experts, inspection, origins, per_row, quantized, remote_code
from neuron_hf.model.architecture import Architecture
from neuron_hf.model.inspection import Unsupported
from neuron_hf.training.layers import Call


class Replica:
    def __init__(
        self, model: PreTrainedModel, architecture: Architecture, dtype: torch.dtype | None, adapter: str | None = None
    ) -> None:
        """With a `dtype`, the weights that autocast would cast at every call are cast here."""
        self._adapter = adapter
        self.drops_out = inspection.drops_out(model)
        self.layers = [self._copy(layer) for layer in architecture.layers]
        self.norm = nn.Sequential(*map(self._copy, architecture.tail))
        self.head = self._copy(model.get_output_embeddings())
        self.head_sets_its_dtype = "forward" in vars(self.head)  # TRL's fp32 head
        replacements: dict[nn.Module, nn.Module] = {layer: _Tap() for layer in architecture.layers}
        replacements |= {part: nn.Identity() for part in architecture.tail}
        self.stem = cast(PreTrainedModel, self._copy(architecture.backbone, replacements))
        vars(self.stem)["neuron_embedding"] = self.stem.get_input_embeddings()  # Dynamo cannot trace that search
        if dtype is not None:
            for part in self.layers if self.head_sets_its_dtype else (*self.layers, self.head):
                _cast_matrices(part, dtype)

    def _copy(self, module: nn.Module, replacements: dict[nn.Module, nn.Module] | None = None) -> nn.Module:
        """Neither a mode that changes nothing, nor whether a weight trains, must select another program."""
        result = copies.with_interfaces(module, replacements or {})
        if self._adapter is not None:
            per_row.select(result, self._adapter)
        for part in result.modules():
            part.training &= self.drops_out
            part._parameters.update({name: _frozen(weight) for name, weight in part._parameters.items()})
        return result


class _Tap(nn.Module):
    """Takes the place of a layer, and notes the arguments that the stock backbone has prepared for it."""

    def forward(self, hidden: torch.Tensor, *args: object, neuron_calls: list[Call], **kwargs: object) -> torch.Tensor:
        neuron_calls.append((args, kwargs))
        return hidden


def check_replicable(model: PreTrainedModel) -> None:
    """Beyond the model's inspection: the engine calls none of the steps of stock `generate` that drive the model."""
    if not prepares_its_own_inputs(model):
        raise Unsupported("the model's inputs are prepared by a wrapper, as in prompt tuning")
    steps = [(name, getattr(model, name)) for name in vars(GenerationMixin) if name[:2] != "__" and name != "generate"]
    remote = (name for name, step in steps if origins.declared_home(step).startswith(remote_code.PACKAGE))
    if step := origins.first_foreign(steps) or next(remote, None):
        raise Unsupported(f"{type(model).__name__} has its own `{step}`")
    if inspection.neftune_alpha(model.get_input_embeddings()):
        raise Unsupported("NEFTune's noise depends on how many tokens a call has")


def prepares_its_own_inputs(model: PreTrainedModel) -> bool:
    return getattr(model.prepare_inputs_for_generation, "__self__", None) is model


def matrices(part: nn.Module) -> list[tuple[nn.Module, str]]:
    """The weights that `part` multiplies by, as (module, attribute)."""
    found: list[tuple[nn.Module, str]] = []
    for module in (each for each in part.modules() if not quantized.is_quantized(each)):
        if isinstance(module, nn.Linear | Conv1D):
            found.append((module, "weight"))
        elif experts.are_stacked(module):
            found += [(module, name) for name in experts.matrix_names(module)]  # type: ignore[arg-type]
    return found


def _cast_matrices(part: nn.Module, dtype: torch.dtype) -> None:
    if places := [(module, name) for module, name in matrices(part) if getattr(module, name).dtype != dtype]:
        weights = _cast([getattr(module, name) for module, name in places], dtype)
        for (module, name), weight in zip(places, weights, strict=True):
            module._parameters[name] = _frozen(weight)


@region("the cast of the weights for generation")
def _cast(weights: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    return [weight.to(dtype) for weight in weights]


def _frozen(weight: torch.Tensor | None) -> nn.Parameter | None:
    return None if weight is None else nn.Parameter(weight.detach(), requires_grad=False)

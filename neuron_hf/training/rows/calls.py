"""What the blocks of one call of a model have in common, and the form in which each is handed to the device."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from neuron_hf.training.passes import Sequences
from neuron_hf.training.states import States

Arguments = dict[str, Any]
Run = Callable[[Arguments, Tensor | None, Tensor], tuple[Tensor, ...]]  # on a piece: arguments, seed and hidden states


class LaidOut(NamedTuple):
    """One call of a block."""

    states: States
    by_piece: list[Arguments]
    run: Run
    others: Callable[[], list[tuple[Run, Arguments]]] = list  # the shapes that later calls may take, to compile now


@dataclass
class Shared:
    is_stock: bool = False  # then no code of the script's sees what passes between the blocks
    is_never_masked: bool = False  # then a missing mask may stay missing, which the flash kernel needs
    real: Tensor | None = None  # the call's mask, if nothing is read at the positions that it hides
    may_repeat_images: bool = False
    masks: dict[Hashable, Tensor | None] = field(default_factory=dict)
    sequences: list[tuple[Tensor | None, object, Sequences | None]] = field(default_factory=list)  # by their mask
    packings: dict[Hashable, Any] = field(default_factory=dict)
    _uploads: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def afresh(self) -> "Shared":
        return Shared(self.is_stock, self.is_never_masked, self.real, self.may_repeat_images)

    def pieces(self, tensor: Tensor, layout: Hashable, upload: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """All blocks get the same masks and positions, which cross only once."""
        key = layout, torch.is_grad_enabled(), None if tensor.is_inference() else tensor._version
        if key not in (known := self._uploads.setdefault(tensor, {})):
            known[key] = upload()
        return known[key]

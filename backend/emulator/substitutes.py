"""Host kernels for the few ops whose CPU kernel differs from an accelerator's."""

import torch

from neuron_hf.backend.emulator import widening
from neuron_hf.backend.emulator.native import core, untraced

_library = torch.library.Library("neuron_emulator", "DEF")


def of(qualified: str) -> str:
    """The op that runs in place of this one, or nothing."""
    name = qualified.removeprefix("aten::")
    widened = name in widening.OPS or (name.endswith(".out") and name.removesuffix(".out") in widening.OUT_VARIANTS)
    if name in ("native_dropout", "histc") or (widened and widening.is_needed()):
        return f"neuron_emulator::{name.replace('.', '_')}"
    return ""


@untraced
def _native_dropout(values: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The CPU's takes no generator, so it would draw from the CPU's stream."""
    p = 0.0 if train is False else p
    kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p, generator=core.generator())
    return values * kept * (1 / (1 - p) if p < 1 else 0.0), kept


@untraced
def _histc(values: torch.Tensor, bins: int, low: float, high: float) -> torch.Tensor:
    """The CPU's refuses integers, which mixture-of-experts routers count."""
    return torch.histc(values.double(), bins, low, high).to(values.dtype)


def install() -> None:
    _library.define("native_dropout(Tensor values, float p, bool? train) -> (Tensor, Tensor)")
    _library.impl("native_dropout", _native_dropout, "CPU")
    _library.define("histc(Tensor values, int bins, Scalar low, Scalar high) -> Tensor")
    _library.impl("histc", _histc, "CPU")
    widening.install(_library)

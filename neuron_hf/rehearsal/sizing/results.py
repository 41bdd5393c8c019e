"""What a shapes-only rehearsal finds, as plain data and as a short table."""

import dataclasses
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tabulate import tabulate

from neuron_hf.rehearsal import wording
from neuron_hf.rehearsal.schema import Estimate, Survey
from neuron_hf.rehearsal.sizing.timing import Load

VERSION = 1  # of `as_json`
GIB = 2**30
TIGHT = 0.9  # the device also keeps its compiled programs in this memory, and nobody has measured how much they take

WEIGHTS = "weights"
GRADIENTS = "gradients"
OPTIMIZER = "optimizer"
OTHER_MODELS = "reference and reward models"
COLLECTIVES = "gathered weights and gradient buffers"
ACTIVATIONS = "activations"
HEAD = "LM head"
CACHE = "KV cache"
GENERATION = "generation's weights and scratch"


class Reading(NamedTuple):
    """Of a job's data."""

    rows: int | None = None
    survey: Survey | None = None
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trial:
    """One recipe, run once on shapes-only tensors."""

    parts: dict[str, int]  # bytes of the first core at its peak, the largest first
    phase: str  # "training", "generation" or "evaluation"
    parameters: int
    settings: dict[str, int]  # those that bear on memory, with TRL's defaults filled in
    tp_sizes: tuple[int, ...] = (1,)  # into how many parts tensor parallelism can usefully split the model
    assumptions: tuple[str, ...] = ()
    cp_sizes: tuple[int, ...] = (1,)
    ep_sizes: tuple[int, ...] = (1,)
    load: Load | None = None

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Suggestion:
    overrides: tuple[str, ...]
    hardware: str
    peak_bytes: int
    global_batch: int  # examples a step


@dataclass(frozen=True)
class Sizing:
    name: str
    hardware: str
    parameters: int
    global_batch: int
    capacity_bytes: int  # of a core
    peak_bytes: int
    phase: str
    parts: dict[str, int]
    assumptions: tuple[str, ...]
    suggestion: Suggestion | None = None  # only for a job that does not fit
    quantized: Suggestion | None = None  # the same, on its own hardware, with other maths
    shorter: Suggestion | None = None  # the same, on its own hardware, with less of each row
    has_adapter: bool = False
    data: Survey | None = None
    estimates: tuple[Estimate, ...] = ()

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.capacity_bytes

    def as_json(self) -> dict[str, object]:
        return {"version": VERSION, "fits": self.fits} | dataclasses.asdict(self)

    def __str__(self) -> str:
        rows = [(part, size) for part, size in self.parts.items() if size >= self.peak_bytes / 1000]
        rows += [(f"peak, in {self.phase}", self.peak_bytes), ("a core has", self.capacity_bytes)]
        cells = [(label, f"{size / GIB:.2f} GiB") for label, size in rows]
        table = tabulate(cells, tablefmt="plain", colalign=("left", "right"))
        lines = [f"{self.name} on {self.hardware} (from shapes alone; not measured on Trainium)"]
        lines.append(textwrap.indent(table, "  "))
        if any(one["fits"] for one in self.estimates):
            lines += [*wording.estimate_lines(self.estimates), ""]
        lines += [wording.data(self.data)] if self.data else []
        lines += [f"Assumed: {text}." for text in self.assumptions]
        return "\n".join([*lines, *self._verdict(), *self._other_ways()])

    def _other_ways(self) -> Iterator[str]:
        for way, other in (
            ("Frozen weights in 4 bits change the maths, and peak", self.quantized),
            ("A shorter length cuts more text, and peaks", self.shorter),
        ):
            if other is not None:
                yield f"{way} at {other.peak_bytes / GIB:.2f} GiB on {other.hardware}:"
                yield f"  {shlex.join(other.overrides)}"

    def _verdict(self) -> list[str]:
        if self.fits:
            is_tight = self.peak_bytes > TIGHT * self.capacity_bytes
            return ["It fits, but compiled programs need room too, and may not find it." if is_tight else "It fits."]
        if (better := self.suggestion) is None:
            fix = "Take a smaller model." if self.has_adapter else "Use LoRA, or take a smaller model."
            said = "It does not fit, and no batch size or layout that was tried does."
            return [said if self.shorter or self.quantized else f"{said} {fix}"]
        lines = [
            f"It does not fit. It peaks at {better.peak_bytes / GIB:.2f} GiB on {better.hardware}, with:",
            f"  {shlex.join(better.overrides)}",
        ]
        if better.global_batch != self.global_batch:
            lines.append(f"That changes the examples a step from {self.global_batch} to {better.global_batch}.")
        return lines

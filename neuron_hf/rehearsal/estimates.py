"""The steps, time and cost of a whole run on each type of instance. Times are modelled; a price is the user's."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from neuron_hf import hardware
from neuron_hf.errors import UsageError
from neuron_hf.rehearsal.schema import Estimate, Range

TRN3 = "trn3"  # AWS describes only UltraServers of it, so this stands for as many of its cores as the job has
OWN = ""  # the type of a price that was given without one

Prices = Mapping[str, float]  # of an hour, by type


class Run(NamedTuple):
    instance: str
    cores: int
    steps: float | None  # on these cores
    by_epochs: bool  # more replicas then need fewer steps
    step_seconds: Mapping[str, Range]  # by chip
    compile_seconds: Range
    peak_bytes: int


def read_prices(words: Sequence[str]) -> dict[str, float]:
    prices = {}
    for word in words:
        name, _, amount = word.rpartition("=")
        try:
            price = float(amount.removeprefix("$"))
        except ValueError:
            price = math.nan
        if not 0 < price < 1e9:
            raise UsageError(f"--price is {word!r}. Give the price of an hour as a number: 12.5, or trn2.48xlarge=12.5")
        prices[name if name in (OWN, TRN3) else hardware.instance(name).name] = price
    return prices


def of(run: Run, prices: Prices) -> list[Estimate]:
    """The job's own instance first. Another type is filled with copies of the job's layout, if it can hold one."""
    own = hardware.instance(run.instance)
    prices = {own.name if name == OWN else name: price for name, price in prices.items()}
    found = []
    for other in sorted(hardware.INSTANCES.values(), key=lambda other: other != own):
        nodes = math.ceil(run.cores / other.cores)
        if other == own or nodes == 1 or other.efa_devices:
            copies = 1 if other == own else nodes * other.cores // run.cores
            found.append(_estimate(run, other.name, other.chip, nodes, copies, prices.get(other.name)))
    return [*found, _estimate(run, TRN3, TRN3, 1, 1, prices.get(TRN3))]


def _estimate(run: Run, name: str, chip: str, nodes: int, copies: int, price: float | None) -> Estimate:
    steps = run.steps and math.ceil(run.steps / (copies if run.by_epochs else 1))
    step, compiling = run.step_seconds[chip], run.compile_seconds
    total = (compiling[0] + steps * step[0], compiling[1] + steps * step[1]) if steps else None
    return {
        "instance": name,
        "nodes": nodes,
        "cores": run.cores * copies,
        "batch_factor": copies,
        "fits": run.peak_bytes <= hardware.GIB_A_CORE[chip] * 2**30,
        "steps": int(steps) if steps else None,
        "step_seconds": step,
        "compile_seconds": compiling,
        "run_seconds": total,
        "cost": (total[0] * nodes * price / 3600, total[1] * nodes * price / 3600) if total and price else None,
    }

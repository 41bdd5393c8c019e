"""A run's figures: those that go into the trainer's logs, and the few lines with which it ends."""

import time
from collections import Counter
from types import ModuleType
from typing import NamedTuple

from neuron_hf import backend
from neuron_hf.backend import aws
from neuron_hf.shapes.cost_model import CHIPS

SETTLING_STEPS = 2  # the optimizer compiles in the first, and DDP rebuilds its buckets in the second
PREFIX = "neuron/"
_OF_THIS_CPU = " (on this CPU; it says nothing of Trainium)"


def _arithmetic() -> ModuleType:
    from neuron_hf.training import arithmetic  # it loads the models' code, and an adapter imports this module early

    return arithmetic


class Pace(NamedTuple):
    tokens: int = 0
    seconds: float = 0.0


class Summary:
    """Rates cover the steps after the run has settled, without evaluation and saving. Late compiles cover those too.

    Nothing here waits for the device or runs on it.
    """

    def __init__(self, path: str, flops_a_token: float = 0.0, cores: int = 1) -> None:
        self._path, self._flops_a_token, self._cores = path, flops_a_token, cores
        self._device = backend.describe()
        self._steps = self._syncs = self._tokens_before = 0
        self._pace = self._logged_pace = Pace()
        self._settled: backend.Counters | None = None
        self._excused = 0
        self._arithmetic: Counter[str] = Counter()
        self.resume()

    def resume(self) -> None:
        """What has happened since the last step is no part of the next."""
        self._since = time.perf_counter(), backend.counters().syncs or 0
        self._arithmetic_before = _arithmetic().so_far()

    def excuse(self, programs: int) -> None:
        """They are not late: an evaluation that could not be foreseen has run for the first time."""
        self._excused += programs if self._settled else 0

    def end_step(self, tokens_so_far: int) -> None:
        (seconds, syncs), before = self._since, self._arithmetic_before
        self.resume()
        self._steps += 1
        if self._steps == SETTLING_STEPS:
            self._settled = backend.counters()
        elif self._steps > SETTLING_STEPS:
            self._syncs += self._since[1] - syncs
            self._arithmetic.update({name: total - before[name] for name, total in self._arithmetic_before.items()})
            tokens = self._pace.tokens + tokens_so_far - self._tokens_before
            self._pace = Pace(tokens, self._pace.seconds + self._since[0] - seconds)
        self._tokens_before = tokens_so_far

    def logs(self) -> dict[str, float]:
        """Rates since the last call, and totals. What the device or the trainer does not report is left out."""
        now, peak_bytes = backend.counters(), aws.peak_memory()
        figures: dict[str, float | None] = {
            "programs": now.programs,
            "compiles": None if now.programs is None else now.programs - (now.disk_hits or 0),
            "late_compiles": self._late(now),
            "peak_memory_gib": None if peak_bytes is None else peak_bytes / 2**30,
        }
        # An RL trainer counts its tokens once in a round of several steps.
        if (tokens := self._pace.tokens - self._logged_pace.tokens) > 0:
            rate = tokens / (self._pace.seconds - self._logged_pace.seconds)
            self._logged_pace = self._pace
            mark = "emulated_" if self._device.emulated else ""
            figures[f"{mark}tokens_per_second"] = rate
            if (mfu := self._mfu(rate)) is not None:
                figures |= {f"{mark}mfu": mfu, "mfu_peak_tflops": self._peak_flops() / 1e12}
        return {PREFIX + name: value for name, value in figures.items() if value is not None}

    def __str__(self) -> str:
        device, end = self._device, backend.counters()
        rows: dict[str, object] = {
            "device": "emulated neuron" if device.emulated else f"neuron ({device.chip})",
            "path": self._path,
            "programs": end.programs if end.graphs is None else f"{end.programs}, of which {end.graphs} graphs",
        }
        if end.disk_hits:
            rows["from the cache"] = end.disk_hits
        if self._steps > SETTLING_STEPS:
            rows["late compiles"] = self._late(end)
            rows["syncs a step"] = None if end.syncs is None else round(self._syncs / (self._steps - SETTLING_STEPS), 1)
        if self._pace.tokens > 0:
            rate = self._pace.tokens / self._pace.seconds
            rows["tokens a second"] = f"{rate:,.0f}{_OF_THIS_CPU if device.emulated else ''}"
            if not device.emulated and (mfu := self._mfu(rate)) is not None:
                rows["MFU"] = f"{mfu:.1%} of {self._peak_flops() / 1e12:,.1f} TFLOPS, the bf16 peak of the run's cores"
        if excess := _arithmetic().over_the_minimum(self._arithmetic):
            parts = ", ".join(f"{name} {share:.2f}" for name, share in excess.items() if round(share, 2))
            rows["FLOPs"] = f"{1 + sum(excess.values()):.2f} times the minimum" + f" ({parts})" * bool(parts)
        if end.programs is None:
            rows["programs"] = None
        lines = [
            f"  {name:<16} {'not reported by this device' if value is None else value}" for name, value in rows.items()
        ]
        return "\n".join(["summary", *lines])

    def _late(self, now: backend.Counters) -> int | None:
        return None if now.programs is None else now.programs - ((self._settled or now).programs or 0) - self._excused

    def _peak_flops(self) -> float:
        return CHIPS[self._device.chip].bf16_flops * self._cores

    def _mfu(self, tokens_a_second: float) -> float | None:
        if self._device.chip not in CHIPS or not self._flops_a_token:
            return None
        return tokens_a_second * self._flops_a_token / self._peak_flops()

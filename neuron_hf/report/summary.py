"""The few lines with which a run ends."""

import time

from neuron_hf import backend

SETTLING_STEPS = 2  # the optimizer compiles in the first, and DDP rebuilds its buckets in the second


class Summary:
    """Rates cover the steps after the run has settled, without evaluation and saving. Late compiles cover those too."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._steps = self._syncs = self._tokens = self._tokens_before = 0
        self._seconds = 0.0
        self._settled: backend.Counters | None = None
        self.resume()

    def resume(self) -> None:
        """What has happened since the last step is no part of the next."""
        self._since = time.perf_counter(), backend.counters().syncs or 0

    def end_step(self, tokens_so_far: int) -> None:
        seconds, syncs = self._since
        self.resume()
        self._steps += 1
        if self._steps == SETTLING_STEPS:
            self._settled = backend.counters()
        elif self._steps > SETTLING_STEPS:
            self._seconds += self._since[0] - seconds
            self._syncs += self._since[1] - syncs
            self._tokens += tokens_so_far - self._tokens_before
        self._tokens_before = tokens_so_far

    def __str__(self) -> str:
        device, end = backend.describe(), backend.counters()
        rows: dict[str, object] = {
            "device": "emulated neuron" if device.emulated else f"neuron ({device.chip})",
            "path": self._path,
            "programs": end.programs if end.graphs is None else f"{end.programs}, of which {end.graphs} graphs",
        }
        if self._settled is not None and self._steps > SETTLING_STEPS:
            rows["late compiles"] = None if end.programs is None else end.programs - (self._settled.programs or 0)
            rows["syncs a step"] = None if end.syncs is None else round(self._syncs / (self._steps - SETTLING_STEPS), 1)
            if self._tokens > 0:
                note = " (on this CPU; it says nothing of Trainium)" if device.emulated else ""
                rows["tokens a second"] = f"{self._tokens / self._seconds:,.0f}{note}"
        if end.programs is None:
            rows["programs"] = None
        lines = [
            f"  {name:<16} {'not reported by this device' if value is None else value}" for name, value in rows.items()
        ]
        return "\n".join(["summary", *lines])

"""What a run may cost the device, on the workload of the benchmarks."""

import pytest

from benchmarks.workload import LONG_RUN, Workload, measure
from tests.support import processes

LIMITS = {
    "SFT": {"programs": 30, "graphs": 20, "launches": 80, "syncs": 4, "transferred_bytes": 256 * 1024},
    "GRPO": {"programs": 45, "graphs": 30, "launches": 200, "syncs": 10, "transferred_bytes": 1024 * 1024},
}


@pytest.mark.parametrize("trainer", LIMITS)
def test_twenty_steps(trainer):
    figures = processes.call(processes.NEURON, measure, Workload(trainer)).value
    measured = figures.a_step | {"programs": figures.total.programs, "graphs": figures.total.graphs}
    assert {name: measured[name] for name, limit in LIMITS[trainer].items() if measured[name] > limit} == {}
    assert (figures.late_compiles, figures.total.fallbacks) == (0, 0)
    assert figures.total.flash_attentions > 0 == figures.total.plain_attentions
    assert figures.a_step["tokens"] / figures.a_step["slots"] >= 0.8 or trainer != "SFT"


@pytest.mark.full
def test_a_long_run_fills_its_slots():
    figures = processes.call(processes.NEURON, measure, Workload(steps=40, announced_steps=LONG_RUN, layers=1)).value
    assert figures.a_step["tokens"] / figures.a_step["slots"] >= 0.93
    assert figures.total.graphs <= 60
    assert figures.late_compiles == 0


def test_peak_memory_is_linear_in_length():
    def peak(length):
        config = {"per_device_train_batch_size": 1, "max_length": None}
        workload = Workload(steps=3, layers=1, text_length=length // 2 - 1, config=config)
        return processes.call(processes.NEURON, measure, workload).value.peak_bytes

    assert peak(8192) <= 8 * peak(1024)

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import torch_neuronx

from neuron_hf import backend
from tests.backend.counting import ones
from tests.support import processes

DOCUMENTED = """
    is_available is_initialized init current_device set_device device device_count get_device_name
    get_device_properties Stream stream current_stream default_stream set_stream wait_stream wait_event record_event
    query synchronize Event memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_stats
    memory_summary reset_peak_memory_stats reset_accumulated_memory_stats peak_memory_stats segment_pool_analysis
    segment_pool_analysis_summary empty_cache memory manual_seed manual_seed_all seed seed_all initial_seed
    get_rng_state set_rng_state is_bf16_supported get_amp_supported_dtype get_dynamo_metrics reset_dynamo_metrics
"""


def test_torch_neuron_has_the_documented_names_and_no_other():
    assert {name for name in dir(torch.neuron) if not name.startswith("_")} == set(DOCUMENTED.split())
    assert not any(isinstance(getattr(torch.neuron, name), type) for name in ("Stream", "Event", "device"))
    assert isinstance(torch.neuron.Stream(), torch_neuronx.Stream)
    assert vars(torch.neuron.get_device_properties()) == {"name": "trn2", "total_memory": 24 * 2**30}


def test_libraries_find_the_device():
    assert importlib.util.find_spec("torch_neuronx") is not None
    assert torch.accelerator.current_accelerator().type == "neuron"
    assert torch.ones(1).neuron().is_neuron
    assert backend.available() and backend.describe()[:3] == (True, "trn2", 4)


def test_importing_torch_neither_starts_the_runtime_nor_loads_the_compilers():
    script = """
import sys, torch
from neuron_hf import backend
torch.manual_seed(0), torch.neuron.device_count(), backend.available(), backend.describe(), backend.counters()
print(torch.neuron.is_initialized(), *{"torch._dynamo", "torch.utils.cpp_extension"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"]


def fork_before_and_after_use():
    def child_can_use_the_device():
        if (child := os.fork()) == 0:
            try:
                torch.manual_seed(1)  # as a DataLoader's worker does
                os._exit(int(ones(1).item()))
            except RuntimeError as error:
                os._exit(0 if "Cannot re-initialize Neuron runtime in forked subprocess" in str(error) else 2)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    before = child_can_use_the_device()
    ones(1)
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, pin_memory=True)
    return before, child_can_use_the_device(), [(batch.tolist(), batch.is_pinned()) for batch in loader]


def test_a_fork_loses_the_device_only_once_it_was_used():
    assert processes.call(processes.NEURON, fork_before_and_after_use).value == (1, 0, [([0, 1], True), ([2, 3], True)])


def test_cores_are_separate_devices():
    with torch.neuron.device(2):
        elsewhere = ones(256) * 2
    assert (elsewhere.device.index, torch.neuron.current_device(), torch.neuron.memory_allocated(2)) == (2, 0, 1024)
    assert (elsewhere.to("neuron:0") + ones(256)).sum().item() == 768
    with pytest.raises(RuntimeError, match="same device"):
        elsewhere + ones(256)
    with pytest.raises(RuntimeError, match="does not exist"):
        torch.ones(1, device="neuron:4")
    with pytest.raises(ValueError, match="out of range"):
        torch.neuron.set_device(4)


@pytest.mark.parametrize("value", ["0-1,3", "7", "1,1", "all"])
def test_bad_visible_cores_are_named(value, monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", value)
    with pytest.raises(ValueError, match="NEURON_RT_VISIBLE_CORES"):
        torch.neuron.device_count()


def test_metrics_count_only_while_they_are_on():
    from torch_neuronx import metrics

    ones(1, 701).sin()
    assert not metrics.is_enabled() and metrics.get_counter_value("CompilationCache.InMemoryMisses") is None
    values = ones(1, 702)
    metrics.set_enabled(True)
    values.sin(), values.sin(), values.sin()
    metrics.set_enabled(False)
    values.cos()
    assert [metrics.get_counter_value(f"CompilationCache.InMemory{name}") for name in ("Misses", "Hits")] == [1, 2]
    metrics.clear_all()
    assert metrics.get_counter_names() == []


def test_trackers_list_names():
    values = ones(3)
    torch_neuronx.clear_op_tracking()
    torch.multinomial(values.exp(), 1)
    assert (torch_neuronx.get_executed_ops(), torch_neuronx.get_fallback_ops()) == (
        ["aten::exp"],
        ["aten::multinomial"],
    )

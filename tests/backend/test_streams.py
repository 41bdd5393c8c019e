import pytest
import torch

from tests.backend.counting import counted, ones

WAITS = {
    "device": torch.neuron.synchronize,
    "accelerator": torch.accelerator.synchronize,
    "stream": lambda: torch.neuron.current_stream().synchronize(),
    "event": lambda: torch.neuron.record_event().synchronize(),
    "item": lambda: ones(1).item(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_pinned_download_arrives_only_after_a_wait(wait):
    source = ones(3)
    with counted() as gained:
        target = source.to("cpu", non_blocking=True)
        source.add_(1)
        assert target.is_pinned() and target.isnan().all()
        WAITS[wait]()
    assert (target.tolist(), gained.syncs) == ([1, 1, 1], 1)


def test_an_event_covers_only_earlier_downloads():
    earlier = ones(2).to("cpu", non_blocking=True)
    event = torch.neuron.record_event()
    later = ones(2).to("cpu", non_blocking=True)
    event.synchronize()
    assert earlier.tolist() == [1, 1] and later.isnan().all()


def test_offloading_on_a_side_stream_needs_no_host_wait():
    side, values = torch.neuron.Stream(), ones(1024) * 3
    with counted() as gained:
        side.wait_stream(torch.neuron.current_stream())
        with torch.neuron.stream(side):
            assert torch.neuron.current_stream() == side != torch.neuron.default_stream()
            parked = torch.empty(1024, pin_memory=True).copy_(values, non_blocking=True)
            values.record_stream(side)
        held = torch.neuron.memory_allocated()
        del values
        assert held - torch.neuron.memory_allocated() == 4096
        torch.neuron.wait_event(side.record_event())
        back = parked.to("neuron", non_blocking=True)
    assert torch.neuron.current_stream() == torch.neuron.default_stream()
    assert (gained.syncs, gained.transferred_bytes, back.sum().item()) == (0, 8192, 3072)


def test_timing_events_are_ordered():
    first, second = torch.neuron.Event(enable_timing=True), torch.neuron.Event(enable_timing=True)
    first.record(), ones(2), second.record()
    assert second.query() and first.elapsed_time(second) > 0

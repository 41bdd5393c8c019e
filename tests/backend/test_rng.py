import pytest
import torch
import torch.nn.functional as F

from tests.backend.counting import ones

DRAWS = {
    "rand": lambda device: torch.rand(64, device=device),
    "randn_like": lambda device: torch.randn_like(torch.empty(64, device=device)),
    "dropout": lambda device: F.dropout(torch.ones(64, device=device)),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_the_device_has_its_own_seeded_stream(kind):
    def draw(device):
        torch.manual_seed(7)
        return DRAWS[kind](device).tolist()

    on_host = draw("cpu")
    assert draw("neuron") == draw("neuron") != on_host
    assert DRAWS[kind]("cpu").tolist() == on_host  # the device's draws left the CPU's generator alone


def test_restoring_the_state_does_not_replay():
    torch.manual_seed(7)
    state = torch.neuron.get_rng_state()
    first = DRAWS["rand"]("neuron")
    torch.neuron.set_rng_state(state)
    assert (state.dtype, state.shape, state.device.type) == (torch.uint8, (16,), "cpu")
    assert not torch.equal(first, DRAWS["rand"]("neuron"))


def test_another_state_reseeds_the_cpu_too():
    torch.manual_seed(7)
    state = torch.neuron.get_rng_state()
    torch.manual_seed(8)
    torch.neuron.set_rng_state(state)
    assert torch.neuron.initial_seed() == torch.initial_seed() == 7


def test_an_explicit_generator_is_rejected():
    with pytest.raises(RuntimeError, match="explicit generator"):
        ones(2).normal_(generator=torch.Generator("neuron"))


def test_dropout_scales_what_it_keeps_and_its_gradient_follows():
    torch.manual_seed(0)
    x = ones(4000, requires_grad=True)
    dropped = F.dropout(x, 0.2)
    dropped.sum().backward()
    assert set(dropped.tolist()) == {0, 1.25} and torch.equal(x.grad, dropped)
    assert dropped.mean().item() == pytest.approx(1, abs=0.03)

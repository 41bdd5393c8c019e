import pytest
import torch

from neuron_hf import backend
from neuron_hf.backend.regions import compiled
from neuron_hf.model.experts import blocked_experts
from tests.support import tiny


def experts_of(family, count):
    name = "num_experts" if family == "qwen3_moe" else "num_local_experts"
    model = tiny.make_model(family, layers=1, **{name: count})
    model.config._experts_implementation = "eager"
    return model.model.layers[0].mlp.experts


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("seed", range(10))
def test_no_token_is_dropped_however_uneven_the_routing(family, seed, monkeypatch):
    monkeypatch.setattr("neuron_hf.model.experts.WEIGHTS_AT_A_TIME", 4096 * (1 + seed))
    torch.manual_seed(seed)
    count, tokens = int(torch.randint(2, 17, ())), int(torch.randint(1, 400, ()))
    bias = torch.randn(count) * (0, 1, 100)[seed % 3]
    weights, chosen = (torch.randn(tokens, count) + bias).softmax(1).topk(2)
    experts, inputs = experts_of(family, count), [torch.randn(tokens, 32).requires_grad_(), weights.requires_grad_()]

    def results(output):
        return output, *torch.autograd.grad(output.square().mean(), [*inputs, *experts.parameters()])

    found, expected = blocked_experts(experts, inputs[0], chosen, weights), experts(inputs[0], chosen, weights)
    torch.testing.assert_close(results(found), results(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("count", "top_k"), [(4, 2), (8, 2), (32, 4), (128, 8)])
def test_work_is_within_three_tenths_of_the_routed_and_never_syncs(count, top_k):
    experts, tokens = experts_of("qwen3_moe", count).to("neuron"), 4096
    weights, chosen = torch.rand(tokens, count).topk(top_k)
    inputs = [tensor.to("neuron") for tensor in (torch.randn(tokens, 32), chosen, weights)]
    before = backend.counters()
    with torch.no_grad():
        blocked_experts(experts, *inputs)
    after = backend.counters()
    routed = 2 * tokens * top_k * (experts.gate_up_proj[0].numel() + experts.down_proj[0].numel())
    queueing = 2 * 257 * count * tokens * top_k  # a block's triangle, which only so narrow a model notices
    assert routed <= after.flops - before.flops - queueing <= 1.3 * routed
    assert (after.syncs, after.fallbacks) == (before.syncs, before.fallbacks)


def test_no_copy_of_the_weights_is_kept_for_the_backward_pass():
    experts = experts_of("qwen3_moe", 64).to("neuron")
    weights, chosen = torch.rand(32, 64).topk(2)
    hidden = torch.randn(32, 32).to("neuron").requires_grad_()
    inputs = hidden, chosen.to("neuron"), weights.to("neuron")
    resting = torch.neuron.memory_allocated()
    output = compiled(blocked_experts)(experts, *inputs)
    assert torch.neuron.memory_allocated() - resting < experts.down_proj.nbytes / 2
    output.sum().backward()
    assert hidden.grad.cpu().any()

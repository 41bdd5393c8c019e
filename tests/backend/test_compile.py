import copy

import pytest
import torch
import torch._dynamo

from neuron_hf import backend
from tests.backend.counting import counted, ones


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "neuron", "dynamic": False, "fullgraph": True} | options)


def test_a_linear_layer_gives_the_same_eager_and_compiled():
    torch.manual_seed(0)
    on_host, x = torch.nn.Linear(16, 8), torch.randn(4, 16)
    eager, graph = copy.deepcopy(on_host).to("neuron"), copy.deepcopy(on_host).to("neuron")
    results = [on_host(x), eager(x.to("neuron")), compiled(graph)(x.to("neuron"))]
    for result in results:
        result.square().sum().backward()
    assert torch.equal(results[1], results[2]) and torch.equal(eager.weight.grad, graph.weight.grad)
    torch.testing.assert_close(results[2].cpu(), results[0])
    torch.testing.assert_close(graph.weight.grad.cpu(), on_host.weight.grad)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_symbolic_shape_is_refused(dynamic):
    double = compiled(lambda x: x * 2, dynamic=dynamic)
    if dynamic is None:
        double(ones(3))
    with pytest.raises(
        RuntimeError, match="Dynamic shapes detected in the model, but torch-neuronx requires static shapes"
    ):
        double(ones(4))


def test_a_mode_is_ignored_with_a_warning(caplog):
    assert compiled(lambda x: x + 1, mode="max-autotune")(ones(1)).item() == 2
    assert "max-autotune" in caplog.text


def test_graphs_count_by_content_and_launch_once_a_call():
    x, gradient = ones(3, 17, requires_grad=True), ones(3, 3)

    def cost(function):
        x.grad = None
        with counted() as gained:
            compiled(function)(x).backward(gradient)
        return gained.graphs, gained.programs, gained.launches, gained.flops

    flops = 3 * 2 * 3 * 17 * 3
    assert cost(lambda a: (a @ a.T).sin() + 2) == (2, 2, 2, flops)
    assert [sum(program.flops.values()) for program in backend.programs()[-2:]] == [flops // 3, 2 * flops // 3]
    assert cost(lambda renamed: (renamed @ renamed.T).sin() + 2) == (0, 0, 2, flops)
    assert cost(lambda a: (a @ a.T).sin() + 3) == (1, 1, 2, flops)  # the backward graph is the same


def test_a_graph_casts_without_a_sync_and_holds_int64_in_32_bits():
    large = torch.tensor([2**32 + 5], device="neuron")
    with counted() as gained:
        result = compiled(lambda x: ((x + 1).float(), x.float().nan_to_num()))(large)
    assert (gained.syncs, gained.fallbacks, result[0].item()) == (0, 0, 6.0)


BREAKS = {
    "sort": lambda x: x.sort().values,
    "argsort": lambda x: torch.argsort(x, stable=True),
    "topk": lambda x: torch.topk(x, k=16384).values,
    "multinomial": lambda x: x.multinomial(1),
    "grouped_mm": lambda x: torch.nn.functional.grouped_mm(x[:512].view(2, 16, 16), x[:512].view(2, 16, 16)),
}


@pytest.mark.parametrize("name", BREAKS)
def test_forced_graph_breaks(name):
    def function(x):
        return BREAKS[name](x + 1) * 2

    with pytest.raises(torch._dynamo.exc.Unsupported, match=f"{name}.* cannot be compiled for neuron"):
        compiled(function)(ones(16385, dtype=torch.bfloat16))
    assert compiled(function, fullgraph=False)(ones(16385, dtype=torch.bfloat16)).device.type == "neuron"


def test_smaller_sorts_stay_in_the_graph():
    x = ones(2, 16384)
    with counted() as gained:
        compiled(lambda x: x.sort().values.topk(16383).values)(x)
    assert (gained.launches, gained.fallbacks) == (1, 0)


def test_random_draws_are_not_baked_in():
    noise = compiled(lambda x: torch.rand_like(x))
    assert not torch.equal(noise(ones(8)), noise(ones(8)))


def test_intermediates_are_freed_as_the_graph_runs():
    x, chain = ones(1024), compiled(lambda x: x.sin().cos().exp().tanh().neg())
    chain(x)
    with counted() as gained:
        chain(x)
    assert gained.peak_bytes == 2 * x.nbytes


def test_attention_is_gated_inside_a_graph():
    query = ones(1, 1, 384, 8, requires_grad=True)
    attend = compiled(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum())
    with counted() as gained:
        attend(query).backward()
    assert (gained.flash_attentions, gained.plain_attentions) == (1, 1)

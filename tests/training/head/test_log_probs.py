"""The fused head against whole logits in float64."""

import pytest
import torch

from neuron_hf.training.head import blocks, vocabulary
from neuron_hf.training.head.blocks import Projection, Transform
from neuron_hf.training.head.divergence import Side, divergence
from neuron_hf.training.head.log_probs import OUTPUTS, score_tokens

TILE, WIDTH, SLOTS = 32, 16, 50
PLAIN = Transform(torch.float32)
BENT = Transform(torch.float32, scale=0.5, softcap=3.0, temperature=0.7)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", TILE * 40)


def make_head(size, bias, seed=0, dtype=torch.float32, width=WIDTH):
    """The same leaves on the device and in float64."""
    torch.manual_seed(seed)
    values = [torch.randn(SLOTS, width), torch.randn(size, width) * 4 / width**0.5, torch.randn(size) if bias else None]
    return [
        [None if value is None else move(value.to(dtype)).requires_grad_() for value in values]
        for move in (lambda value: value.to("neuron"), torch.Tensor.double)
    ]


def whole_logits(leaves, slots, transform):
    raw = torch.nn.functional.linear(leaves[0][slots], *leaves[1:]) * transform.scale
    return (
        transform.softcap * torch.tanh(raw / transform.softcap) if transform.softcap else raw
    ) / transform.temperature


def assert_same_gradients(ours, exact, our_values, exact_values):
    weights = [torch.randn(value.shape) for value in our_values]
    for values in (our_values, exact_values):
        sum((value * weight).sum() for value, weight in zip(values, weights, strict=True)).backward()
    for mine, theirs in zip(ours, exact, strict=True):
        if mine is not None and mine.requires_grad:
            torch.testing.assert_close(mine.grad.cpu().double(), theirs.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("size", "positions", "bias", "transform", "frozen"),
    [(120, 70, False, PLAIN, False), (101, 33, True, BENT, False), (120, 1, False, PLAIN, True)],
    ids=["even chunks", "ragged, with bias, cap, scale and temperature", "frozen"],
)
def test_every_output_and_gradient(size, positions, bias, transform, frozen):
    ours, exact = make_head(size, bias)
    ours[1].requires_grad_(not frozen)
    slots = torch.randint(SLOTS, (positions,))
    logits = whole_logits(exact, slots, transform)
    targets = torch.where(torch.rand(positions) < 0.5, logits.argmax(1), torch.randint(size, (positions,)))
    log_p = logits.log_softmax(1)
    expected = {
        "log_probs": log_p.gather(1, targets[:, None])[:, 0],
        "entropy": -(log_p.exp() * log_p).sum(1),
        "log_sum_sq_probs": (2 * log_p).logsumexp(1),
        "mean_logits": logits.mean(1),
        "is_top1": logits.argmax(1) == targets,
    }
    scores = score_tokens(ours[0], slots, targets, Projection(*ours[1:], transform), TILE, OUTPUTS)
    torch.testing.assert_close(scores, expected, check_dtype=False, atol=2e-5, rtol=1e-5)
    assert_same_gradients(ours, exact, *([each["log_probs"], each["entropy"]] for each in (scores, expected)))
    assert (ours[1].grad is None) == frozen


@pytest.mark.parametrize("narrowed", [False, True])
def test_support_and_score_ids_match_trls_own_head(narrowed):
    from trl.kernels import ChunkedLogProbFunction

    ours, exact = make_head(101, bias=True)
    stock = [leaf.detach().float().requires_grad_() for leaf in exact]
    slots, targets = torch.randint(SLOTS, (20,)), torch.randint(101, (20,))
    support = torch.cat([targets[:, None], torch.randint(101, (20, 6))], 1).masked_fill(
        torch.arange(7) > slots[:, None], -1
    )
    listed = support if narrowed else None, support[:, :3]
    scores = score_tokens(ours[0], slots, targets, Projection(*ours[1:], BENT), TILE, (), *listed)
    expected = ChunkedLogProbFunction.apply(stock[0][slots], *stock[1:], targets, 0.7, 64, 3.0, 0.5, (), *listed)
    values = [scores["log_probs"], scores["score_log_probs"]], [expected[0], expected[-1]]
    torch.testing.assert_close(*values, atol=2e-5, rtol=1e-5)
    for leaves, (log_probs, listed_log_probs) in zip((ours, stock), values, strict=True):
        (log_probs.sum() + (listed_log_probs * torch.arange(3)).sum()).backward()
        assert all(leaf.grad is not None for leaf in leaves)
    torch.testing.assert_close([leaf.grad.cpu() for leaf in ours], [leaf.grad for leaf in stock], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_error_in_bf16_is_no_larger_than_stocks(seed, monkeypatch):
    from trl.kernels import ChunkedLogProbFunction

    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", TILE * 1000)
    ours, exact = make_head(4000, False, seed, torch.bfloat16, width=128)
    stock = [leaf.detach().bfloat16().requires_grad_() for leaf in exact[:2]]
    slots, weights = torch.arange(SLOTS), torch.randn(SLOTS)
    log_p = whole_logits(exact, slots, PLAIN).log_softmax(1)
    targets = log_p.exp().multinomial(1)[:, 0]
    values = [
        log_p.gather(1, targets[:, None])[:, 0],
        score_tokens(ours[0], slots, targets, Projection(*ours[1:], Transform(torch.bfloat16)), TILE)["log_probs"],
        ChunkedLogProbFunction.apply(*stock, None, targets, 1.0, 1000)[0],
    ]
    results = []
    for value, leaves in zip(values, (exact, ours, stock), strict=True):
        (value * weights).sum().backward()
        results.append([tensor.detach().cpu().double() for tensor in (value, leaves[0].grad, leaves[1].grad)])
    for truth, mine, theirs in zip(*results, strict=True):
        assert (mine - truth).norm() <= (theirs - truth).norm()


def test_a_confident_prediction_keeps_its_small_loss():
    hidden, weight = torch.eye(WIDTH, device="neuron"), (torch.eye(120, WIDTH) * 40).to("neuron")
    scores = score_tokens(hidden, torch.tensor([3]), torch.tensor([3]), Projection(weight, None, PLAIN), TILE)
    assert scores["log_probs"].item() == pytest.approx(-119 * torch.e**-40, rel=1e-4, abs=0)


def test_a_label_outside_the_vocabulary_is_named():
    (hidden, weight, _), _ = make_head(120, False)
    with pytest.raises(ValueError, match="label 120 is outside"):
        score_tokens(hidden, torch.tensor([0]), torch.tensor([120]), Projection(weight, None, PLAIN), TILE)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_divergence(beta):
    (ours, exact), (teacher, exact_teacher) = make_head(120, True), make_head(120, False, seed=1, width=8)
    slots, teacher_slots = torch.randint(SLOTS, (2, 45))
    log_p = whole_logits(exact, slots, BENT).log_softmax(1)
    log_q = whole_logits(exact_teacher, teacher_slots, PLAIN).log_softmax(1).detach()

    def kl(log_a, log_b):
        return (log_a.exp() * (log_a - log_b)).sum(1)

    log_mix = ((1 - beta) * log_p.exp() + beta * log_q.exp()).log()
    between = beta * kl(log_q, log_mix) + (1 - beta) * kl(log_p, log_mix)
    expected = {0.0: kl(log_q, log_p), 1.0: kl(log_p, log_q)}.get(beta, between)
    student = Side(ours[0], slots, Projection(*ours[1:], BENT))
    values, entropy = divergence(student, Side(teacher[0], teacher_slots, Projection(*teacher[1:], PLAIN)), beta, TILE)
    torch.testing.assert_close(
        [values, entropy], [expected, -(log_p.exp() * log_p).sum(1)], check_dtype=False, atol=2e-5, rtol=1e-5
    )
    assert_same_gradients(ours, exact, [values], [expected])
    assert teacher[1].grad is None


def test_targets_of_other_chunks_do_not_crowd_the_scatter_onto_one_row(monkeypatch):
    scattered, index_add = [], torch.Tensor.index_add_
    monkeypatch.setattr(
        torch.Tensor, "index_add_", lambda *args: scattered.append(args[2].tolist()) or index_add(*args)
    )
    hidden, weight, local = torch.ones(8, 4), torch.ones(16, 4), torch.tensor([-30, -9, -1, 12, 16, 20, 40, 99])
    sums = blocks.Sums(torch.zeros(8, 4), torch.zeros(16, 4), None)
    chunk = Projection(weight, None, Transform(torch.float32))
    product, factors = hidden @ weight.T, torch.eye(1, 4).expand(8, 4)
    vocabulary._backward_block._function(hidden, chunk, local, vocabulary.Wanted(), product, factors, sums)
    assert len(set(*scattered)) == 8
    assert sums.weight.sum(1).nonzero().tolist() == [[12]]

"""Deferred logits against real ones: the usual losses, and random sequences of ops."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.trainer_pt_utils import LabelSmoother
from trl.experimental.gkd import GKDTrainer
from trl.trainer.utils import entropy_from_logits, selective_log_softmax

from neuron_hf import backend
from neuron_hf.shapes.plan import Plan
from neuron_hf.shapes.shape import Shape
from neuron_hf.training.head import blocks
from neuron_hf.training.mixing import Mixing

ROWS, LENGTH, WIDTH, WORDS = 3, 50, 8, 45
SEEDED = torch.Generator().manual_seed(0)
IDS = torch.randint(WORDS, (ROWS, LENGTH), generator=SEEDED)
LABELS = IDS.masked_fill(torch.rand(ROWS, LENGTH, generator=SEEDED) < 0.3, -100)
MASK = LABELS != -100
CLASS_WEIGHTS = torch.rand(WORDS, generator=SEEDED) + 0.5


@pytest.fixture(autouse=True)
def three_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 128 * WORDS // 3)


def mode():
    """A batch takes two pieces."""
    return Mixing(Plan([Shape(128)], tile=128), {WORDS}, keeps_on_host=True)


def leaves(device):
    generator = torch.Generator().manual_seed(1)
    shapes = (ROWS, LENGTH, WIDTH), (WORDS, WIDTH), (WORDS,), (WORDS, WIDTH)
    hidden, *weights = (torch.randn(shape, generator=generator) * 0.7 for shape in shapes)
    return [x.requires_grad_() for x in (hidden, *(weight.to(device) for weight in weights))]


def outcome(program, device):
    """The result, the gradients, and whether the logits stayed deferred."""
    hidden, weight, bias, other = tensors = leaves(device)
    with mode():
        logits = F.linear(hidden, weight, bias)
        result = program(logits, F.linear(hidden.flip(1), other))
        stayed = getattr(logits, "is_pending", False)
        result = result.float() + 0
        weighing = torch.rand(result.shape, generator=torch.Generator().manual_seed(2))
        if result.requires_grad:
            (result * weighing).sum().backward()
    gradients = [torch.zeros(x.shape) if x.grad is None else x.grad.cpu() for x in tensors]
    return [result.detach(), *gradients], stayed


def assert_same(program):
    (ours, stayed), (real, _) = outcome(program, "neuron"), outcome(program, "cpu")
    for mine, theirs in zip(ours, real, strict=True):
        scale = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=1e-4 * max(scale, 0.1), equal_nan=True)
    return stayed


def cross_entropy(**options):
    return lambda x, _: F.cross_entropy(x.view(-1, WORDS), LABELS.view(-1), **options)


LOSSES = {
    "Transformers' causal loss": lambda x, _: ForCausalLMLoss(x, LABELS, WORDS),
    "Transformers' label smoothing": lambda x, _: LabelSmoother()({"logits": x}, LABELS, shift_labels=True),
    "class weights and smoothing": cross_entropy(weight=CLASS_WEIGHTS, label_smoothing=0.2),
    "class weights, no reduction": cross_entropy(weight=CLASS_WEIGHTS, reduction="none"),
    "another ignored class": lambda x, _: F.cross_entropy(x.flatten(0, 1), IDS.flatten(), ignore_index=3),
    "no label at all": lambda x, _: F.cross_entropy(x.flatten(0, 1), IDS.flatten() * 0 - 100, reduction="sum"),
    "classes in the middle": lambda x, _: torch.nn.CrossEntropyLoss(reduction="none")(x.transpose(1, 2), LABELS),
    "masked rows": lambda x, _: F.nll_loss(x[MASK].log_softmax(-1), LABELS[MASK]),
    "TRL's log-probs": lambda x, _: selective_log_softmax(x / 0.7, IDS),
    "TRL's entropy": lambda x, _: entropy_from_logits(x),
    "entropy by softmax": lambda x, _: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1),
    "a soft-cap": lambda x, _: ForCausalLMLoss(torch.tanh(x / 2) * 2, LABELS, WORDS),
    "z-loss": lambda x, _: x.logsumexp(-1).square(),
    "row by row": lambda x, _: torch.stack(
        [row.log_softmax(-1).gather(-1, own[:, None]) for row, own in zip(x, IDS, strict=True)]
    ),
    "argmax": lambda x, _: x[:, :-1].argmax(-1),
    "max": lambda x, _: x.max(-1).values * x.max(dim=-1).indices,
    "top-k": lambda x, _: x.topk(20).values * x.topk(20, dim=-1).indices,
    "the teacher's top-k": lambda x, t: x.log_softmax(-1).gather(-1, t.topk(5).indices),
    "forward KL": lambda x, t: GKDTrainer.generalized_jsd_loss(x, t.detach(), LABELS, beta=0),
    "JSD, both trained": lambda x, t: GKDTrainer.generalized_jsd_loss(x, t, LABELS, beta=0.3, temperature=2.0),
    "KL from probabilities": lambda x, t: F.kl_div(x.log_softmax(-1), t.softmax(-1), reduction="batchmean"),
    "a mean over everything": lambda x, _: (x**2).mean() + x.detach().mean(),
    "under a checkpoint": lambda x, _: checkpoint(lambda y: y.logsumexp(-1), x, use_reentrant=False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_usual_loss_matches_and_never_holds_the_logits(name):
    assert assert_same(LOSSES[name])


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 3)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def written(x):
    x[..., 2] = -3.0
    return x


def without_gradients(x):
    with torch.no_grad():
        return x * 0.5


def like(x, seed, *shape):
    return torch.rand(shape or x.shape[:-1], generator=torch.Generator().manual_seed(seed))


STEPS = {
    "shift": lambda x: x[..., 1:, :] if x.ndim > 1 and x.size(-2) > 1 else x,
    "first": lambda x: x[0] if x.ndim > 1 else x,
    "flatten": lambda x: x.reshape(-1, x.size(-1)),
    "swap": lambda x: x.transpose(0, 1) if x.ndim > 2 else x[None],
    "by mask": lambda x: x[like(x, 3) < 0.8],
    "by index": lambda x: x[torch.tensor([0, 0, -1])] if x.ndim > 1 and len(x) else x,
    "half": lambda x: x.chunk(2)[0] if x.ndim > 1 else x,
    "contiguous": lambda x: x.contiguous(),
    "clone": lambda x: x.clone(),
    "float": lambda x: x.float().to("cpu"),
    "detach": lambda x: x.detach(),
    "without gradients": without_gradients,
    "scale": lambda x: 1 - x / 1.5,
    "by position": lambda x: x * like(x, 4)[..., None],
    "by word": lambda x: x + like(x, 5, x.size(-1)),
    "masked": lambda x: x.masked_fill(like(x, 6)[..., None] < 0.2, 1.0),
    "centre": lambda x: x - x.mean(-1, keepdim=True),
    "tanh": torch.tanh,
    "log_softmax": lambda x: F.log_softmax(x, dim=-1),
    "softmax": lambda x: x.softmax(-1),
    "softmax over positions": lambda x: x.softmax(0),
    "some words": lambda x: x[..., :30],
    "sine": torch.sin,
    "write": written,
    "divide in place": lambda x: x.div_(2.0),
    "a custom function": Doubled.apply,
    "a custom function that returns a view": lambda x: Reversed.apply(x).clone(),
}
ENDS = {
    "sum": lambda x: x.sum(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "gather": lambda x: x.gather(-1, (like(x, 7)[..., None] * x.size(-1)).long()),
    "cross-entropy": lambda x: F.cross_entropy(x.reshape(-1, x.size(-1)), (like(x, 8).flatten() * x.size(-1)).long()),
    "itself": lambda x: x,
}


def random_program(seed):
    """Each step takes any earlier value, so views, copies and writes meet in every order."""
    rng = random.Random(seed)
    steps = [(rng.choice(list(STEPS)), rng.randrange(-2, 0)) for _ in range(rng.randint(1, 6))]
    ends = [(rng.choice(list(ENDS)), index) for index in (-1, rng.randrange(len(steps) + 2))]

    def program(first, second):
        values = [second, first]
        for name, taken in steps:
            values.append(STEPS[name](values[taken]))
        return torch.cat([ENDS[name](values[index]).flatten() for name, index in ends])

    return program, (steps, ends)


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 400), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_random_sequences_of_ops(seeds):
    compared = 0
    for seed in seeds:
        program, described = random_program(seed)
        try:
            outcome(program, "cpu")
        except RuntimeError:  # torch refuses some writes
            continue
        print(seed, described)
        assert_same(program)
        compared += 1
    assert compared > len(seeds) * 0.7


def test_logits_cost_nothing_until_they_are_used_and_a_whole_read_names_its_line(messages):
    hidden, weight, *_ = leaves("neuron")
    with mode():
        before = backend.counters().flops
        logits = (F.linear(hidden, weight) / 2).float()[:, :-1].log_softmax(-1)
        assert backend.counters().flops == before and logits.shape == (ROWS, LENGTH - 1, WORDS)
        for _ in range(2):
            F.linear(hidden, weight).sin()
    assert [message for message in messages if "needs the whole logits" in message and __file__ in message] == messages
    assert len(messages) == 1


def test_the_grad_mode_and_autocast_are_those_of_the_call():
    hidden, weight, *_ = leaves("neuron")
    with mode():
        with torch.no_grad(), torch.autocast("neuron", torch.bfloat16):
            narrow = F.linear(hidden, weight)
        wide = F.linear(hidden, weight)
        assert narrow.dtype == torch.bfloat16 and not narrow.logsumexp(-1).requires_grad
        with torch.autocast("neuron", torch.bfloat16):
            read_later = wide.logsumexp(-1)
    expected = F.linear(hidden, weight.cpu())
    torch.testing.assert_close(read_later, expected.logsumexp(-1))
    assert torch.equal(narrow, F.linear(hidden.bfloat16(), weight.cpu().bfloat16()))


@pytest.mark.parametrize("change", ["an optimizer", "through data", "in place"])
def test_a_read_after_the_weights_have_changed_gives_the_old_values_or_raises(change):
    hidden, weight, *_ = leaves("neuron")
    expected = F.linear(hidden, weight.cpu()).logsumexp(-1)
    with mode():
        logits = F.linear(hidden, weight)
        if change == "an optimizer":
            logits.mean().backward()
            torch.optim.SGD([weight], lr=100).step()
        elif change == "through data":
            weight.data.mul_(2)
        else:
            with torch.no_grad():
                weight.mul_(2)
            with pytest.raises(RuntimeError, match="weights were changed in place"):
                logits.logsumexp(-1)
            return
        torch.testing.assert_close(logits.logsumexp(-1), expected)


def test_a_gradient_that_would_be_missed_is_refused():
    hidden, weight, *_ = leaves("neuron")
    with mode():
        watched, late = F.linear(hidden, weight), F.linear(hidden, weight)
        watched.retain_grad()
        (watched.sum() + late.sum()).backward()
        assert torch.equal(watched.grad, torch.ones(ROWS, LENGTH, WORDS))
        with pytest.raises(RuntimeError, match="first, and then use them"):
            late.retain_grad()


def test_the_device_is_freed_with_the_logits():
    hidden, weight, *_ = leaves("neuron")
    gc.collect()
    gc.disable()
    try:
        before = torch.neuron.memory_allocated()
        with mode():
            logits = F.linear(hidden, weight)[:, 1:].log_softmax(-1)
            assert torch.neuron.memory_allocated() > before
            del logits
        assert torch.neuron.memory_allocated() == before
    finally:
        gc.enable()

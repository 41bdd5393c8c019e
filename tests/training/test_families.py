"""The boundary against the stock model on the CPU, with each sequence run alone."""

import copy

import peft
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from neuron_hf.shapes.plan import Plan
from neuron_hf.training import arithmetic
from neuron_hf.training.scorer import IGNORED, Batch, HeadOptions, Scorer
from tests.support import tiny

ALWAYS = ("gemma2", "gpt2", "gpt_oss")  # the trainers' tests cover the other named families in every run


def make_batch():
    """Padding on both sides, a prefix that three rows share, and rows on either side of a window."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(5, tiny.VOCABULARY, (length,), generator=generator) for length in (150, 60, 45, 9)]
    rows[1][:30], rows[2][:40] = rows[0][:30], rows[0][:40]
    ids = torch.zeros(4, 160, dtype=torch.long)
    for index, (row, start) in enumerate(zip(rows, (0, 5, 100, 151), strict=True)):
        ids[index, start : start + len(row)] = row
    return rows, ids, ids != tiny.PAD


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in ALWAYS else pytest.mark.full) for name in tiny.PACKED]
)
def test_values_and_gradients_match_each_row_alone(family):
    stock = tiny.make_model(family).train()
    model = copy.deepcopy(stock).to("neuron")
    model.gradient_checkpointing_enable()
    scorer, before = Scorer(model, Plan(spread=1.0)), arithmetic.totals[arithmetic.TOKENS]
    experts = hasattr(stock.config, "router_aux_loss_coef")
    rows, ids, real = make_batch()

    outputs = [stock(row[None], **{"output_router_logits": True} if experts else {}) for row in rows]
    expected = torch.cat(
        [
            out.logits[0, :-1].log_softmax(-1).gather(1, row[1:, None])[:, 0]
            for out, row in zip(outputs, rows, strict=True)
        ]
    )
    balance = torch.zeros(())
    if experts:
        router_logits = tuple(torch.cat(layer) for layer in zip(*(out.router_logits for out in outputs), strict=True))
        balance = load_balancing_loss_func(router_logits, 4, 2)
    (balance - expected.mean()).backward()

    targets = ids[:, 1:].masked_fill(~(real[:, 1:] & real[:, :-1]), IGNORED)
    scores = scorer.token_scores(Batch(ids, real.long()), targets, HeadOptions(), with_balancing_loss=experts)
    log_probs = scores["log_probs"][targets != IGNORED]
    (scores.get("aux_loss", torch.zeros(())) - log_probs.mean()).backward()

    assert arithmetic.totals[arithmetic.TOKENS] - before == 264 - 30 - 40
    torch.testing.assert_close(log_probs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.get("aux_loss", torch.zeros(())), balance, atol=1e-5, rtol=0)
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-7, name


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "o_proj"], "use_dora": True},
        {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    ],
    ids=["DoRA", "LoRA on experts"],
)
def test_an_adapter_runs_in_the_compiled_layer(settings, messages):
    stock = peft.get_peft_model(
        tiny.make_model("qwen3_moe", layers=1), peft.LoraConfig(init_lora_weights=False, **settings)
    )
    model, ids = copy.deepcopy(stock).to("neuron"), torch.arange(5, 45)[None]
    stock(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).sum().backward()
    scores = Scorer(model.get_base_model(), outermost=model).token_scores(Batch(ids), ids[:, 1:], HeadOptions())
    scores["log_probs"].sum().backward()
    assert not [message for message in messages if "rejected" in message]
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert not theirs.requires_grad or (ours.grad.cpu() - theirs.grad).norm() <= 1e-4 * theirs.grad.norm(), name

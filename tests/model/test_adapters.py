"""Each of PEFT's methods: in the compiled layer with stock's numbers, or refused for a reason."""

import copy
import re

import peft
import pytest
import torch

from neuron_hf.model import inspection
from neuron_hf.training.boundary import Boundary
from neuron_hf.training.scorer import Batch, HeadOptions, Scorer
from tests.support import tiny

# A name is the method's, then a space and any variant's.
COMPILED = {
    **{name: {} for name in ("BEFT", "DEFT", "DELORA", "FROD", "GLORA", "HIRA", "HRA", "LOHA", "LOKR", "LORA")},
    **{name: {} for name in ("OSF", "PACA", "PEANUT", "SUPERTUNING", "TINYLORA", "UNILORA")},
    **{name: {"r": 4} for name in ("GRALORA", "MISS", "PSOFT", "RANDLORA", "SHIRA", "VERA")},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 20, "scaling": 5.0},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "LORA KaSA": {"kasa_config": {}},
    "LORA MiCA": {"init_lora_weights": "mica"},
    "MISS bat": {"r": 4, "init_weights": "bat"},
    "OFT": {"oft_block_size": 4},
    "ROAD": {"group_size": 8},
    "TINYLORA embedding": {"target_modules": ["embed_tokens"]},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [5, 9]},
    "VBLORA": {"vector_length": 8, "num_vectors": 6},
    "WAVEFT": {"n_frequency": 20, "scaling": 1.0},
}
REFUSED = {
    "ADALORA": ("AdaLoraModel", {"total_step": 9}),
    "BOFT dropout": ("draws noise", {"boft_block_size": 4, "boft_dropout": 0.5}),
    "LILY": ("depends on the others", {}),
    "LOKR dropout": ("draws noise", {"rank_dropout": 0.5}),
    "LORA MonteCLoRA": ("Monteclora", {"monteclora_config": {}}),
    "LORA VeLoRA": ("Velora", {"velora_config": {"init_type": "batch_average"}}),
    "POLY": ("PolyModel", {}),
    "PVERA": ("draws noise", {"r": 4}),
}
# These add tokens or a second pass, and wrap no layers that could be tried alone.
AROUND_THE_MODEL = {"PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE"}
AROUND_THE_MODEL |= {"ADAPTION_PROMPT", "SHADOW", "XLORA"}
ALWAYS = ("LOHA", "SHIRA")


def adapted(name, options, layers=1):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[name.split()[0]](**{"target_modules": ["q_proj", "down_proj"]} | options)
    model = peft.get_peft_model(tiny.make_model(layers=layers), config).train()
    with torch.no_grad():  # most start as the identity, where some gradients are zero
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    return model


def test_no_method_is_left_out():
    assert {name.split()[0] for name in (*COMPILED, *REFUSED, *AROUND_THE_MODEL)} == {x.value for x in peft.PeftType}


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in ALWAYS else pytest.mark.full) for x in COMPILED])
def test_a_method_runs_in_the_compiled_layer(name):
    if name == "ADAMSS":
        pytest.importorskip("sklearn")
    stock, model = (adapted(name, COMPILED[name], layers=2) for _ in range(2))  # a copy would lose OSF's hooks
    ids = torch.randint(5, tiny.VOCABULARY, (2, 20))
    for each in (stock, model.to("neuron")):
        each.gradient_checkpointing_enable({"use_reentrant": False})

    torch.manual_seed(0)
    expected = stock(input_ids=ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    expected.sum().backward()
    generator = torch.get_rng_state()

    torch.manual_seed(0)
    scorer = Scorer(model.get_base_model(), outermost=model)
    found = scorer.token_scores(Batch(ids), ids[:, 1:], HeadOptions())["log_probs"]  # a rejected region would raise
    found.sum().backward()

    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    trained = [pair for pair in zip(model.parameters(), stock.parameters(), strict=True) if pair[1].grad is not None]
    assert trained
    for ours, theirs in trained:
        assert (ours.grad.cpu() - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-6


@pytest.mark.parametrize(
    ("name", "options"), [("LOKR", {}), pytest.param("ADALORA", {"total_step": 9}, marks=pytest.mark.full)]
)
def test_a_block_of_the_row_layout_is_compiled_and_draws_what_stock_draws(name, options, messages):
    def train(model):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
        ids = torch.arange(5, 45).view(2, 20)
        torch.manual_seed(0)
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        return loss.item(), torch.get_rng_state()

    expected, model = train(adapted(name, options)), adapted(name, options).to("neuron")
    with (boundary := Boundary()).running(), boundary.on_host():
        boundary.intercept(model)
        torch.testing.assert_close(train(model), expected, atol=1e-4, rtol=0)
    assert any("row layout" in x for x in messages) and not any("op by op" in x for x in messages), messages


@pytest.mark.parametrize("name", REFUSED)
def test_a_method_that_could_tell_is_refused_in_any_mode_and_left_as_it_was(name):
    reason, options = REFUSED[name]
    model = adapted(name, options).eval()
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert re.search(reason, inspection.change_in(model))
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)

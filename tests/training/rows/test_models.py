"""Models behind the boundary, in whichever layout they get, against their own forward on the CPU."""

import copy
import random
from contextlib import contextmanager
from itertools import pairwise, product

import pytest
import torch
import transformers

from neuron_hf import backend
from neuron_hf.shapes.plan import Plan
from neuron_hf.shapes.shape import Shape
from neuron_hf.training.boundary import Boundary
from neuron_hf.training.rows import patterns
from neuron_hf.training.scorer import IGNORED
from tests.census import configs
from tests.matrix.script_cells import LINEAR_ATTENTION, MAMBA
from tests.support import tiny

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SPECIFIC = {
    "albert": {"embedding_size": 16},
    "cohere2": {"sliding_window": 4},
    "distilbert": {"hidden_dim": 32},
    "falcon_mamba": MAMBA,
    "jetmoe": {"kv_channels": 8},
    "mamba": MAMBA,
    "mamba2": MAMBA | {"num_heads": 8, "n_groups": 1, "chunk_size": 8},
    "modernbert": {"local_attention": 4, "classifier_pooling": "mean", "cls_token_id": 3, "sep_token_id": 4},
    "qwen3_5_text": LINEAR_ATTENTION,
    "qwen3_next": LINEAR_ATTENTION | _EXPERTS | {"shared_expert_intermediate_size": 8},
}
DECODERS = ["bloom", "cohere", "falcon", "glm4", "gpt_bigcode", "olmo", "olmo3", "opt", "phi"]
DECODERS += ["stablelm", "starcoder2", "falcon_mamba", "mamba", "mamba2", "lfm2", "qwen3_5_text", "qwen3_next"]
DECODERS += ["jetmoe"]
ENCODERS = ["albert", "bert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"]
MIXING_THEIR_PADS = ["convbert", "deberta-v2", "fnet"]
CASES = [
    *((family, "CausalLM") for family in (*tiny.PACKED, *DECODERS)),
    *((family, "SequenceClassification") for family in ("gpt2", "opt", "qwen3", *ENCODERS, *MIXING_THEIR_PADS)),
    *((family, "TokenClassification") for family in ("qwen3", "bert", "deberta-v2")),
    *((family, "MaskedLM") for family in ("bert", "modernbert", "roberta")),
]
IN_CI = [("opt", "CausalLM"), ("bert", "MaskedLM"), ("convbert", "SequenceClassification")]


def make_model(family, head="CausalLM", **options):
    torch.manual_seed(0)
    if family == "falcon":  # it derives its head size
        config = transformers.FalconConfig(vocab_size=200, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
    else:
        config = tiny.make_config(family, **SPECIFIC.get(family, {}) | options)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()


def make_batch(head="CausalLM", lengths=(11, 5, 8), side="right"):
    generator = torch.Generator().manual_seed(0)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(5, tiny.VOCABULARY, mask.shape, generator=generator) * mask
    labels = (ids % 2 if head == "TokenClassification" else ids).masked_fill(mask == 0, IGNORED)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids[:, -1] % 2 if head.startswith("Seq") else labels}


@contextmanager
def behind_the_boundary(model, lengths=(128,), rows=2):
    """So many of the longest rows make a pass."""
    boundary = Boundary()
    boundary.plan = Plan(
        [Shape(lengths[-1], rows)], 128, piece=rows * lengths[-1], is_open=True, row_lengths=list(lengths)
    )
    with boundary.running(), boundary.step({model.to("neuron"): boundary.plan}, []):
        yield model


def results(model, batch):
    output = model(**batch)
    loss = output.loss + output.logits.square().mean()  # it reads the pads too
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return loss, output.logits + 0, torch.cat([part.cpu().flatten() for part in gradients if part is not None])


def assert_same(model, batch):
    loss, logits, gradients = results(model, batch)
    with behind_the_boundary(copy.deepcopy(model)) as ours:
        new_loss, new_logits, new_gradients = results(ours, batch)
    torch.testing.assert_close(new_loss, loss, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(new_logits, logits, atol=1e-4, rtol=1e-4)
    assert (new_gradients - gradients).norm() < 1e-4 * gradients.norm()


@pytest.mark.parametrize(
    ("family", "head"), [pytest.param(*case, marks=() if case in IN_CI else pytest.mark.full) for case in CASES]
)
def test_the_loss_every_logit_and_the_gradients_are_stocks(family, head, messages):
    has_router = family in ("gpt_oss", "mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next")
    model = make_model(family, head, **{"output_router_logits": True} if has_router else {})
    for side in ("right", "left"):
        assert_same(model, make_batch(head, side=side))
    assert not [message for message in messages if "rejected" in message]
    if family in MIXING_THEIR_PADS:
        assert any("op by op" in message and "padding changes its result" in message for message in messages)
    elif family in ("bert", "opt", "roberta"):
        assert any("runs on packed tokens" in message for message in messages)
    elif family not in ("bloom", "falcon", "gpt_oss", "jetmoe", "mamba", "falcon_mamba"):
        assert not [message for message in messages if "op by op" in message]


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        pytest.param(*x, marks=[pytest.mark.full] * (x != ("t5", "sdpa")))
        for x in product(["t5", "bart"], ["eager", "sdpa"])
    ],
)
def test_an_encoder_and_a_decoder_compile_their_blocks_with_or_without_padding(family, attention, messages):
    stock, counts = configs.make_model("Seq2SeqLM", family), []
    stock.set_attn_implementation(attention)
    batches = [make_batch(lengths=lengths) for lengths in ((11, 5, 8), (7, 7), (30,))]
    batches = [batch | {"labels": batch["labels"][:, :6].contiguous(), "use_cache": False} for batch in batches]
    expected = [results(stock, batch) for batch in batches]
    with behind_the_boundary(copy.deepcopy(stock)) as model:
        for batch, (_, logits, gradients) in zip(batches, expected, strict=True):
            _, new_logits, new_gradients = results(model, batch)
            torch.testing.assert_close(new_logits, logits, atol=1e-4, rtol=1e-4)
            assert (new_gradients - gradients).norm() < 1e-4 * gradients.norm()
            counts.append(backend.counters().programs)
    assert counts == counts[:1] * 3, backend.programs()[counts[0] :]
    # The first block of each of T5's stacks makes the bias of positions for the others.
    reasons = {message.rpartition(": ")[2] for message in messages if "op by op" in message}
    assert reasons == ({"it returns more than hidden states"} if family == "t5" else set())


def test_a_checkpointed_block_recomputes_in_its_own_shapes_after_the_plan_has_grown():
    def gradient(model):
        model.gradient_checkpointing_enable()
        model.model.layers[0].register_forward_hook(lambda *_: None)
        sum(model(**make_batch(lengths=lengths)).loss for lengths in ((9, 4), (300,))).backward()
        return model.model.layers[0].mlp.up_proj.weight.grad.cpu()

    stock = make_model("llama", layers=1).train()
    with behind_the_boundary(copy.deepcopy(stock)) as model:
        found = gradient(model)
    torch.testing.assert_close(found, gradient(stock), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["dynamic", pytest.param("longrope", marks=pytest.mark.full)])
def test_rotary_embeddings_that_follow_the_length_stay_exact_in_packed_blocks(kind, messages):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 8}
    for lengths in ((5, 3), (20, 7)):
        model = make_model("llama", layers=1, max_position_embeddings=8, rope_parameters=rope)
        assert_same(model, make_batch(lengths=lengths))
    assert any("runs on packed tokens" in message for message in messages)


@pytest.mark.parametrize("seed", range(20))
def test_sequences_are_read_back_from_their_mask_and_from_no_other(seed):
    rng = random.Random(seed)
    pattern = patterns.Pattern(seed % 2 == 0, rng.choice([None, 5]) if seed % 2 == 0 else None, False)
    cuts, stop = sorted(rng.sample(range(1, 12), rng.randint(0, 3))), rng.randint(13, 16)
    owners, places = torch.bucketize(torch.arange(16), torch.tensor(cuts), right=True), torch.arange(16)
    mask = (owners[:, None] == owners) & (places < stop)
    mask &= (places[:, None] >= places) & (places[:, None] - places < (pattern.window or 16)) | (not pattern.is_causal)
    found = patterns.sequences_of(mask[None, None], torch.Size([1, 16]), pattern, (places < stop)[None])
    assert [span[1:] for span in found.spans] == list(pairwise([0, *cuts, stop if pattern.is_causal else 16]))
    mask[0, 15] ^= True
    assert patterns.sequences_of(mask[None, None], torch.Size([1, 16]), pattern, None) is None


def test_padding_beyond_an_eager_window_is_stocks():
    assert_same(make_model("gemma2", sliding_window=4), make_batch(lengths=(11, 3)))


@pytest.mark.parametrize("part", ["", "model"], ids=["model", "backbone"])
def test_a_class_that_is_swapped_during_a_run_is_called(part):
    calls = []
    with behind_the_boundary(make_model("llama", layers=1)) as model:
        module = model.get_submodule(part)

        class Counting(type(module)):
            def forward(self, *args, **kwargs):
                calls.append(part)
                return super().forward(*args, **kwargs)

        module.__class__ = Counting
        model(**make_batch())
    assert calls == [part]


def test_every_planned_length_and_any_number_of_passes_compile_at_the_first_call():
    with behind_the_boundary(make_model("opt").train(), lengths=(128, 256)) as model:
        counts = []
        for lengths in ((5,), (200, 9, 130), (7,) * 9, (256,)):
            model(**make_batch(lengths=lengths)).loss.backward()
            model.zero_grad()
            counts.append(backend.counters().programs)
    assert counts == counts[:1] * 4


def test_hidden_states_and_a_cache_that_nobody_asked_for_are_stocks():
    def outputs(model):
        ids = make_batch()["input_ids"][:1]
        first = model(input_ids=ids[:, :-1], output_hidden_states=True)
        cache = next(first[name] for name in ("cache", "past_key_values") if name in first)
        return [x + 0 for x in (*first.hidden_states, model(input_ids=ids[:, -1:], past_key_values=cache).logits)]

    model = make_model("llama")
    with torch.no_grad():
        expected = outputs(model)
        with behind_the_boundary(model):
            torch.testing.assert_close(outputs(model), expected, atol=1e-4, rtol=1e-4)

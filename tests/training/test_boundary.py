"""What a call across the boundary computes, compiles and refuses."""

import copy

import peft
import pytest
import torch
from torch._dynamo.utils import counters as dynamo_counters

from neuron_hf import backend
from neuron_hf.model.architecture import examine
from neuron_hf.model.inspection import Unsupported
from neuron_hf.shapes.plan import Plan
from neuron_hf.shapes.shape import Shape
from neuron_hf.training import arithmetic, backbone, keeping, layers, tiles
from neuron_hf.training.scorer import IGNORED, Batch, HeadOptions, Scorer
from tests.support import tiny


def scorer_of(model, length=128, rows=1):
    return Scorer(model.to("neuron"), Plan([Shape(length, rows)], tile=128, piece=length * rows))


def log_probs(scorer, ids, mask=None, positions=None, targets=None):
    targets = ids[:, 1:] if targets is None else targets
    return scorer.token_scores(Batch(ids, mask, positions), targets, HeadOptions())["log_probs"]


def random_ids(*shape):
    return torch.randint(5, tiny.VOCABULARY, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("mask", [None, torch.ones(1, 7, dtype=torch.long)], ids=["no mask", "all-ones mask"])
def test_packed_samples_do_not_see_each_other(mask):
    scorer, ids = scorer_of(tiny.make_model("llama", layers=1)), random_ids(1, 7)
    with torch.no_grad():
        packed = log_probs(scorer, ids, mask, torch.tensor([[0, 1, 2, 0, 1, 2, 3]]))
        torch.testing.assert_close(packed[:, 3:], log_probs(scorer, ids[:, 3:]))


def test_equal_tokens_at_other_positions_are_not_shared():
    scorer, ids = scorer_of(tiny.make_model("gpt2", layers=1).eval()), random_ids(1, 9).repeat(2, 1)
    with torch.no_grad():
        found = log_probs(scorer, ids, positions=torch.arange(18).view(2, 9))
    assert not torch.allclose(*found, atol=1e-4)


@pytest.mark.parametrize(("spare", "recomputed"), [(2**40, 0), (0, 4), (None, 2)])
def test_only_what_does_not_fit_is_recomputed(monkeypatch, spare, recomputed):
    def run(room):
        monkeypatch.setattr(keeping, "room", lambda *_: room)
        model, before = tiny.make_model(layers=4).train(), arithmetic.so_far()
        model.gradient_checkpointing_enable()
        log_probs(scorer_of(model), random_ids(1, 128)).sum().backward()
        return model.model.embed_tokens.weight.grad.cpu(), (arithmetic.so_far() - before)[arithmetic.RECOMPUTED]

    monkeypatch.setattr(layers, "_saved_bytes", {})
    (expected, every), _ = run(0), run(2**40)
    (a_layer,) = set(layers._saved_bytes.values())
    gradient, flops = run(int(4.9 * a_layer) if spare is None else spare)
    assert flops == every * recomputed / 4 and torch.equal(gradient, expected)
    monkeypatch.setenv(keeping.SETTING, "1")
    assert run(2**40)[1] == every > 0


def test_a_long_rows_mlp_runs_in_tiles_with_the_same_gradients_and_less_memory(monkeypatch):
    def run():
        model = tiny.make_model(layers=1, intermediate_size=2048).train()
        scorer = scorer_of(model, 512)
        torch.neuron.reset_peak_memory_stats()
        resting = torch.neuron.memory_allocated()
        log_probs(scorer, random_ids(1, 512)).sum().backward()
        return model.model.embed_tokens.weight.grad.cpu(), torch.neuron.max_memory_allocated() - resting

    expected, whole = run()
    monkeypatch.setattr(tiles, "WHOLE", 1)
    monkeypatch.setattr(tiles, "TILE", 64 * 2048)
    found, tiled = run()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert tiled < whole / 2


def test_the_number_of_labels_is_not_a_shape():
    stock, ids = tiny.make_model(layers=1), random_ids(2, 100)
    scorer = scorer_of(copy.deepcopy(stock), 256)
    programs = []
    for labelled in (7, 19, 0, 198):
        targets = ids[:, 1:].masked_fill(torch.arange(198).view(2, 99) >= labelled, IGNORED)
        loss = -log_probs(scorer, ids, targets=targets).sum()
        loss.backward()
        scorer.model.zero_grad()
        expected = torch.nn.functional.cross_entropy(stock(ids).logits[:, :-1].mT, targets, reduction="sum")
        torch.testing.assert_close(loss, expected)
        programs.append(backend.counters().programs)
    assert len(set(programs)) == 1


def test_a_large_embedding_is_trained_on_more_tokens_than_the_device_can_sort(monkeypatch):
    monkeypatch.setenv("TORCH_NEURONX_EMBEDDING_BWD_NKI_THRESHOLD", "1")
    monkeypatch.setattr(backbone, "_LARGE_TABLE", 1)
    stock, ids = tiny.make_model(layers=1), random_ids(128, 128)
    scorer = scorer_of(copy.deepcopy(stock), *ids.shape)
    (-log_probs(scorer, ids).mean()).backward()
    stock(ids, labels=ids).loss.backward()
    ours, expected = (model.get_input_embeddings().weight.grad.cpu() for model in (scorer.model, stock))
    torch.testing.assert_close(ours, expected)


def test_dynamo_traces_no_more_for_28_layers_than_for_4():
    def traces(layers):
        torch._dynamo.reset()
        before = dynamo_counters["stats"]["unique_graphs"]
        model = peft.get_peft_model(tiny.make_model(layers=layers), peft.LoraConfig(target_modules=["q_proj"]))
        log_probs(scorer_of(model.get_base_model()), random_ids(2, 9)).sum().backward()
        return dynamo_counters["stats"]["unique_graphs"] - before

    assert traces(28) == traces(4) == 6  # embedding, rotary, layer, norm, and the head's two


def test_lora_dropout_gives_the_same_gradients_with_checkpointing():
    def gradients(checkpointing, seed):
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.5, init_lora_weights=False)
        model = peft.get_peft_model(tiny.make_model(), config).get_base_model().train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(seed)
        log_probs(scorer_of(model), random_ids(2, 20)).sum().backward()
        return torch.cat([weight.grad.cpu().flatten() for weight in model.parameters() if weight.requires_grad])

    plain = gradients(False, seed=1)
    assert torch.equal(gradients(True, seed=1), plain)
    assert not torch.allclose(gradients(True, seed=2), plain, atol=1e-3)


def test_neftune_has_the_size_that_the_batch_gives_it(monkeypatch):
    from transformers.integrations.neftune import activate_neftune

    model, ids, seen = tiny.make_model(layers=1).train(), random_ids(2, 50), []
    clean = model.get_input_embeddings()(ids).detach()
    activate_neftune(model, 5.0)
    add_noise = backbone._add_noise
    monkeypatch.setattr(backbone, "_add_noise", lambda *args: seen.append(add_noise(*args)) or seen[-1])
    with torch.no_grad():
        log_probs(scorer_of(model), ids)
    noise, bound = seen[0].cpu()[0, :100] - clean.flatten(0, 1), 5.0 / (50 * 32) ** 0.5
    assert 0.99 * bound < noise.abs().max() <= 1.0001 * bound
    assert noise.std() == pytest.approx(bound / 3**0.5, rel=0.05)


def test_each_call_inspects_the_model_again():
    scorer, ids = scorer_of(tiny.make_model(layers=1)), random_ids(1, 9)
    with torch.no_grad():
        before = log_probs(scorer, ids)
        with scorer.model.model.norm.register_forward_hook(lambda *_: None), pytest.raises(Unsupported, match="hook"):
            log_probs(scorer, ids)
        assert torch.equal(log_probs(scorer, ids), before)


def test_the_model_is_left_as_it_was():
    model = tiny.make_model(layers=1).to("neuron")
    before = [dict(vars(part)) for part in (*model.modules(), model.config)]
    with torch.no_grad():
        log_probs(scorer_of(model), random_ids(1, 9))
    assert [dict(vars(part)) for part in (*model.modules(), model.config)] == before


def test_a_longer_batch_grows_the_plan_once_and_says_so(messages):
    scorer = scorer_of(tiny.make_model(layers=1))
    with torch.no_grad():
        for length in (200, 190):
            log_probs(scorer, random_ids(1, length))
    assert len(scorer.plan.shapes) == 2
    assert sum("beyond the plan" in message for message in messages) == 1


@pytest.mark.parametrize(
    ("family", "ids", "message"),
    [
        ("qwen3", [[5, 200]], "token id 200 is outside the model's vocabulary of 200"),
        ("gpt2", [[5] * 17], "17 tokens exceeds the model's 16 positions"),
    ],
)
def test_bad_input_is_named(family, ids, message):
    scorer = scorer_of(tiny.make_model(family, layers=1, max_position_embeddings=16))
    with pytest.raises(ValueError, match=message):
        log_probs(scorer, torch.tensor(ids))


def test_a_label_after_padding_has_no_layout():
    with pytest.raises(Unsupported, match="follows a masked position"):
        log_probs(scorer_of(tiny.make_model(layers=1)), random_ids(1, 4), torch.tensor([[0, 1, 1, 1]]))


def test_rotary_embeddings_that_follow_the_length_have_no_layout():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(Unsupported, match="dynamic"):
        examine(tiny.make_model("llama", layers=1, rope_parameters=rope))

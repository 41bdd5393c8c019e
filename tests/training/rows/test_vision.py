"""Needs no processor, and so no torchvision: the patches are random numbers."""

import copy
import itertools

import pytest
import torch

from neuron_hf import backend
from neuron_hf.shapes.plan import Plan
from neuron_hf.shapes.shape import Shape
from neuron_hf.training.deferred import states_of
from neuron_hf.training.rows import operations
from tests.support import tiny_vision
from tests.training.rows.test_models import behind_the_boundary, results

LENGTH = 128
OTHER_TOWERS = ["qwen2_vl", "qwen3_vl"]


def make_batch(*grids):
    """A row for each image."""
    grid = torch.tensor([(1, *sides) for sides in grids])
    is_image = (torch.arange(LENGTH) > 1) & (torch.arange(LENGTH) < 2 + grid.prod(1, keepdim=True) // 4)
    ids = torch.randint(5, 200, is_image.shape).masked_fill(is_image, tiny_vision.IMAGE)
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": is_image.long(),
        "pixel_values": torch.randn(int(grid.prod(1).sum()), 6 * tiny_vision.PATCH**2),
        "image_grid_thw": grid,
        "labels": ids.masked_fill(is_image, -100),
    }


@pytest.mark.parametrize("family", ["qwen2_5_vl", *(pytest.param(x, marks=pytest.mark.full) for x in OTHER_TOWERS)])
def test_a_tower_matches_stock_and_no_size_of_image_is_a_program(family, messages):
    stock, counts = tiny_vision.make_model(family), []
    batches = [make_batch(sides, (4, 6)) for sides in [(2, 2), (12, 16), *itertools.product((2, 10), (4, 12))]]
    twice = make_batch((6, 8), (6, 8))
    batches.append(twice | {"pixel_values": twice["pixel_values"][:48].repeat(2, 1)})
    text = torch.randint(5, 200, (2, 20))
    batches.append({"input_ids": text, "labels": text})
    expected = [results(stock, batch) for batch in batches]
    with behind_the_boundary(copy.deepcopy(stock), lengths=(256,)) as model:
        for batch, (loss, _, gradients) in zip(batches, expected, strict=True):
            new_loss, _, new_gradients = results(model, batch)
            torch.testing.assert_close(new_loss, loss, atol=1e-5, rtol=1e-5)
            assert (new_gradients - gradients).norm() < 1e-4 * gradients.norm()
            counts.append(backend.counters().programs)
    assert counts == counts[:1] * len(batches)
    assert any("VisionBlock runs on packed tokens" in message for message in messages)
    assert not [message for message in messages if "op by op" in message]


def test_an_image_that_a_batch_repeats_goes_through_the_tower_once():
    def flops(model, pixels):
        before = backend.counters().flops
        with torch.no_grad():
            model(**batch | {"pixel_values": pixels}).loss.item()
        return backend.counters().flops - before

    batch = make_batch(*[(12, 16)] * 4)
    with behind_the_boundary(tiny_vision.make_model(), lengths=(256,)) as model:
        flops(model, distinct := batch["pixel_values"])
        assert flops(model, distinct[:192].repeat(4, 1)) < 0.8 * flops(model, distinct)


def test_a_few_ids_for_each_patch_are_not_padded_as_rows():
    ids, table = torch.randint(16, (500, 4)), torch.randn(16, 8)
    found = operations.embedding(Plan([Shape(1024)]), ids, table.to("neuron"))
    assert len(states_of(found).pieces) == 2
    assert torch.equal(found, table[ids])


def test_each_copy_of_an_image_gets_its_own_gradient():
    def gradient(model):
        pixels = batch["pixel_values"][:48].repeat(2, 1).requires_grad_()
        return torch.autograd.grad(model(**batch | {"pixel_values": pixels}).loss, pixels)[0]

    batch, stock = make_batch((6, 8), (6, 8)), tiny_vision.make_model()
    with behind_the_boundary(copy.deepcopy(stock), lengths=(256,)) as model:
        found = gradient(model)
    torch.testing.assert_close(found, gradient(stock), atol=1e-6, rtol=1e-3)


def test_truncated_image_tokens_get_the_error_that_trl_explains():
    batch = make_batch((4, 6))
    batch["input_ids"][0, 2] = 5
    with behind_the_boundary(tiny_vision.make_model()) as model, pytest.raises(ValueError, match="tokens do not match"):
        model(**batch)

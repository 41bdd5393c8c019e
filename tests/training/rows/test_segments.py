"""Recurrent blocks, whose state is carried from one segment of a row to the next."""

import copy

import pytest
import torch

from neuron_hf import backend
from neuron_hf.model.recurrence import unit_lower_inverse
from tests.training.rows.test_models import behind_the_boundary, make_batch, make_model, results


@pytest.mark.parametrize("size", [3, 64])
@pytest.mark.parametrize("repeats", [False, True])
def test_the_inverse_is_that_of_substitution(size, repeats):
    """A repeated token gives equal keys, and so a matrix of ones, on which a series of powers overflows."""
    keys = torch.randn(3, 1 if repeats else size, 16, generator=torch.Generator().manual_seed(0)).expand(3, size, 16)
    matrix = (keys := torch.nn.functional.normalize(keys, dim=-1)) @ keys.mT
    exact = torch.linalg.solve_triangular(matrix.double(), torch.eye(size).double(), upper=False, unitriangular=True)
    torch.testing.assert_close(unit_lower_inverse(matrix), exact.float(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "family", ["lfm2", *(pytest.param(name, marks=pytest.mark.full) for name in ("qwen3_5_text", "mamba2"))]
)
def test_rows_of_several_segments_match_stock_in_one_program_for_all_layers(family, messages):
    model, batch = make_model(family, layers=4).train(), make_batch(lengths=(300, 129, 7), side="left")
    loss, logits, gradients = results(model, batch)
    before = len(backend.programs())
    with behind_the_boundary(copy.deepcopy(model), lengths=(512,), rows=3) as ours:
        new_loss, new_logits, new_gradients = results(ours, batch)
    torch.testing.assert_close((new_loss, new_logits), (loss, logits), atol=1e-3, rtol=1e-4)
    assert (new_gradients - gradients).norm() < 1e-4 * gradients.norm()
    assert not [message for message in messages if "op by op" in message]
    segments = [program for program in backend.programs()[before:] if program.traced.startswith("advance(")]
    assert len(segments) == 2  # forward and backward

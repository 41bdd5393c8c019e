import numpy as np
import pytest

from neuron_hf.model.inspection import Unsupported
from neuron_hf.shapes.shape import Shape
from neuron_hf.training import layout


def random_batch(rng):
    rows, width = rng.integers(1, 7), rng.integers(1, 200)
    ids = rng.integers(0, 2, (rows, width)) * 300  # two tokens, so that prefixes are often shared
    ids[:, : width // 2] = ids[0, : width // 2]
    starts, stops = np.sort(rng.integers(0, width + 1, (2, rows)), axis=0)
    starts *= rng.integers(0, 2, rows)
    return ids, (np.arange(width) >= starts[:, None]) & (np.arange(width) < stops[:, None])


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_each_token_sees_exactly_its_own_prefix(seed, share):
    rng = np.random.default_rng(seed)
    ids, mask = random_batch(rng)
    spans = layout.find_sequences(mask, None, ids.shape)
    limits = layout.Limits(ids.size, 8, window := int(rng.integers(2, 50)), spread=rng.choice([0.25, 4]))
    trees = layout.grow_trees(spans, ids if share else None, limits)
    placed = layout.place([trees], Shape(ids.size + 64), ids.shape, limits)
    (first,), (last,), (to_cells, from_cells, (owners,)) = placed.first, placed.last, placed.unfolding

    assert ((placed.slot_of != layout.PADDING) == mask.ravel()).all()
    assert placed.uses.sum() == mask.sum()
    assert (placed.tokens != layout.PADDING).sum() == sum(tree.size for tree in trees) <= mask.sum()
    for row, column in zip(*np.nonzero(mask), strict=True):
        slot, expected = placed.slot_of.reshape(ids.shape)[row, column], ids[row, : column + 1][mask[row, : column + 1]]
        seen = np.flatnonzero((first <= first[slot]) & (first[slot] <= last))
        assert placed.take(ids)[seen[seen <= slot]].tolist() == expected.tolist()
        cells = np.arange(max(0, from_cells[slot] + 1 - window), from_cells[slot] + 1)
        seen = to_cells[cells[owners[cells] == owners[cells[-1]]]]
        assert placed.take(ids)[seen].tolist() == expected[-window:].tolist()


def test_a_prefix_is_shared_where_it_is_worth_it():
    ids = np.array([[1] * 20, [1] * 12 + [2] * 8, [1] * 2 + [3] * 18, [1] * 20])
    trees = layout.grow_trees(layout.find_sequences(None, None, ids.shape), ids, layout.Limits(100, 8))
    assert [(tree.size, tree.sequences) for tree in trees] == [(28, 2), (20, 1)]


def test_positions_that_start_again_cut_a_row():
    positions = np.array([[0, 1, 2, 0, 1, 5, 6]])
    assert layout.find_sequences(None, positions, (1, 7)) == [(0, 0, 3), (0, 3, 5), (0, 5, 7)]


def test_a_gap_in_the_mask_has_no_layout():
    with pytest.raises(Unsupported, match="gap"):
        layout.find_sequences(np.array([[1, 0, 1]]), None, (1, 3))


def test_positions_that_skip_ahead_under_a_mask_start_no_sequence():
    with pytest.raises(Unsupported, match="skip ahead"):
        layout.find_sequences(np.ones((1, 3)), np.array([[0, 2, 4]]), (1, 3))

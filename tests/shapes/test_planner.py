import numpy as np
import pytest

from neuron_hf.shapes import cost_model
from neuron_hf.shapes.plan import Plan, in_passes
from neuron_hf.shapes.planner import MOST_SHAPES, Examples, Run, make_plan
from neuron_hf.shapes.shape import Shape, length_ladder


def chat_lengths(rng, count, median=250, cap=1024):
    return np.clip(rng.lognormal(np.log(median), 0.7, count), 2, cap).astype(int)


def rows_for(plan, lengths):
    return plan.deal(np.array(lengths), np.ones(len(lengths), int), plan.usable(int(max(lengths)), int(sum(lengths))))


def run_of(batches):
    return Run(cost_model.QWEN3_0_6B, batches, passes=4)


@pytest.mark.parametrize(
    ("longest", "multiple", "expected"),
    [
        (1, 128, (128,)),
        (129, 128, (128, 256)),
        (257, 128, (128, 256, 512)),
        (2100, 128, (128, 256, 512, 1024, 1536, 2048, 2560)),
        (300, 8, (128, 256, 512)),
        (300, 1024, (1024,)),
        (250, 100, (200, 300)),
    ],
)
def test_ladder_suits_flash_attention_and_the_users_multiple(longest, multiple, expected):
    assert length_ladder(longest, multiple) == expected


@pytest.mark.parametrize("seed", range(12))
def test_every_batch_of_the_data_has_a_planned_shape(seed):
    rng = np.random.default_rng(seed)
    count, a_batch, multiple = rng.integers(1, 200), int(rng.integers(1, 9)), int(rng.choice([128, 128, 100, 512]))
    prompt = chat_lengths(rng, count, rng.integers(5, 300), 3000)
    columns = [prompt + chat_lengths(rng, count) for _ in range(rng.integers(1, 4))]
    examples = Examples.of_columns(columns, columns[0] - prompt, a_batch, shared=prompt)
    plan = make_plan([examples], run_of(int(10 ** rng.integers(1, 7))), multiple)

    planned = list(plan.shapes)
    size = min(a_batch, count)
    extremes = [np.argsort(-values)[:size] for values in (examples.tokens, *columns)]
    for batch in [*extremes, *(rng.choice(count, size, replace=False) for _ in range(100))]:
        rows_for(plan, [int(column[row]) for column in columns for row in batch])
    assert plan.shapes == planned
    assert len(planned) <= MOST_SHAPES
    assert all(shape.length % (64 if multiple == 128 else multiple) == 0 for shape in planned)


def test_packed_rows_are_planned_by_their_samples():
    lengths, owners = np.array([1000, 20, *[100] * 10]), np.array([0, 0, *[1] * 10])
    plan = make_plan([Examples(np.array([1020, 1000]), np.array([900]), lengths, owners, 2)], run_of(10))
    assert plan.shapes == [Shape(1024)] and plan.sequences >= 10


def test_a_stream_is_covered_up_to_its_limit():
    sample = Examples(np.array([50, 70]), np.array([50]), np.array([50, 70]), np.arange(2), 4, most_tokens=1024)
    plan = make_plan([sample], run_of(10))
    assert (plan.shapes[-1], plan.worst) == (Shape(1024), [1024] * 4)


@pytest.mark.parametrize(("steps", "most_shapes", "fill"), [(20, 2, 0.8), (100_000, MOST_SHAPES, 0.95)])
def test_a_longer_run_gets_more_shapes_and_fills_them_better(steps, most_shapes, fill):
    rng = np.random.default_rng(0)
    lengths = chat_lengths(rng, 1000)
    examples = Examples.of_columns([lengths], lengths, 4)
    plan = make_plan([examples], run_of(steps))
    batches = [rng.choice(lengths, 4, replace=False) for _ in range(500)]
    assert np.sum(batches) / sum(row.length for batch in batches for row in rows_for(plan, batch)) >= fill
    assert len(plan.shapes) <= most_shapes
    assert make_plan([examples], run_of(steps)) == plan


@pytest.mark.parametrize("seed", range(5))
def test_any_batch_runs_in_few_passes_and_only_a_longer_row_grows_the_plan(seed):
    rng, plan = np.random.default_rng(seed), Plan()
    for _ in range(300):
        lengths = chat_lengths(rng, rng.integers(1, 30), cap=3000)
        rows = rows_for(plan, lengths)
        assert sorted(tree for row in rows for tree in row.trees) == list(range(len(lengths)))
        assert all(lengths[row.trees].sum() <= row.length and len(row.trees) <= plan.sequences for row in rows)
        assert [row for _, own in in_passes(rows, plan.shapes) for row in own] == rows
        assert len(rows) <= 1 + len(lengths) / plan.sequences + 2 * lengths.sum() / rows[-1].length
    assert len(plan.shapes) <= 3

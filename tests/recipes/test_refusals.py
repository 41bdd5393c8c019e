"""A refusal names what is still to be changed."""

import json
from pathlib import Path

import pytest

from neuron_hf.errors import UsageError
from neuron_hf.recipes import catalog, data


def load(rows, *overrides):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return data.load(catalog.resolve("smollm2-135m-sft", ["dataset_name=rows.jsonl", *overrides]))


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ([], "or else `eval_strategy=no eval_on_start=false`"),
        (["eval_strategy=no"], "or else `eval_on_start=false`"),
        (["eval_strategy=no", "dataset_train_split=all_rows"], "set `dataset_train_split` to the one to train on"),
    ],
)
def test_a_missing_split_gets_advice_that_is_not_yet_followed(overrides, fix):
    with pytest.raises(UsageError) as caught:
        load([{"text": "a"}], *overrides)
    assert str(caught.value).endswith(fix)


def test_ktos_label_is_a_truth_value():
    overrides = ("task=kto", "eval_strategy=no", "eval_on_start=false")
    row = {"prompt": "a", "completion": "b"}
    assert list(load([row | {"label": False}, row | {"label": True}], *overrides)["train"]["label"]) == [False, True]
    with pytest.raises(UsageError, match="'label' must be true or false"):
        load([row | {"label": "false"}], *overrides)

"""Files that version 0.1.0 read or printed, beside the values that it resolved them to."""

import dataclasses
import json
from pathlib import Path

import pytest

from neuron_hf.launch import layout
from neuron_hf.recipes import catalog

FOLDER = Path(__file__).parents[1] / "fixtures" / "v1" / "recipes"
RESOLVED = json.loads((FOLDER / "resolved.json").read_text())


def as_text(value):
    return json.dumps(value, sort_keys=True)  # which tells 1 from 1.0 and true


@pytest.mark.parametrize("name", ["by-hand", "standalone", "printed-sft", "printed-dpo", "printed-grpo"])
def test_a_recipe_resolves_to_the_same_values(name):
    overrides = [name.replace("printed-", "trainer=")] if "printed" in name else []  # TRL's command names the trainer
    recipe = catalog.resolve(FOLDER / f"{name}.yaml", overrides)
    found = dataclasses.asdict(recipe)
    assert (found["hardware"].pop("cp"), found["hardware"].pop("ep")) == (1, 1)  # added since, and off
    assert as_text(found) == as_text(RESOLVED[f"{name}.yaml"])


def test_a_printed_accelerate_config_reads_the_same():
    assert as_text(layout.read(FOLDER / "accelerate.yaml")) == as_text(RESOLVED["accelerate.yaml"])

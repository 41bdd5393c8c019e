"""Shapes alone against real runs on the emulator, and the entry point as a user meets it."""

import json
import os

import pytest
import torch
import transformers

from benchmarks import sizing as benchmark
from neuron_hf.errors import UsageError
from neuron_hf.recipes import catalog
from neuron_hf.rehearsal import sizing
from neuron_hf.rehearsal.sizing import results, worker
from tests.support import processes

IN_CI = ("Qwen3, fp32", "Mistral")
CASES = [pytest.param(name, marks=[pytest.mark.full] * (not name.startswith(IN_CI))) for name in benchmark.CASES]
# Two layers of Llama 3 70B: 3.8 billion weights, or 57 GiB with gradients and Adam's state.
WIDE = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 2}
WIDE |= {"num_attention_heads": 64, "num_key_value_heads": 8}


@pytest.mark.parametrize("name", CASES)
def test_the_peak_is_that_of_a_real_run(name):
    found, measured = processes.call(processes.NEURON, benchmark.compare, name).value
    assert found.peak_bytes == pytest.approx(measured, rel=0.02)
    if not benchmark.CASES[name].overrides:  # fp32 throughout, on one core
        weights = pytest.approx(4 * found.parameters, rel=0.001)
        assert (found.parts[results.WEIGHTS], found.parts[results.OPTIMIZER] / 2) == (weights, weights)


def with_and_without_real_images():
    from neuron_hf.recipes import runner
    from neuron_hf.rehearsal.sizing import synthetic
    from tests.support import tiny_vision

    model = tiny_vision.make_model()
    model.save_pretrained("model")
    overrides = ["model_name_or_path=model", "hardware=1-core", "max_length=256", "max_steps=2", "save_strategy=no"]
    overrides += ["gradient_accumulation_steps=2", "use_peft=false"]
    found = worker.size("qwen2-vl-2b-lora", overrides, 1)
    os.environ["NEURON_HF_RECOMPUTE"] = "1"
    parsed = runner.parse(recipe := catalog.resolve("qwen2-vl-2b-lora", overrides))
    data = synthetic.longest_data("sft", parsed.training, model.config, 1)
    options = {"data_collator": data.collator, "processing_class": synthetic.tokenizer()}
    runner.build_trainer(recipe, parsed, data.rows.repeat(4), **options).train()
    return found.peak_bytes, torch.neuron.max_memory_allocated()


@pytest.mark.full
def test_the_peak_with_images_is_that_of_a_real_run():
    found, measured = processes.call(processes.NEURON, with_and_without_real_images).value
    assert found == pytest.approx(measured, rel=0.05)


def test_a_config_folder_that_does_not_fit_gets_a_layout_that_does(tmp_path, monkeypatch):
    folder = tmp_path / "my: modèl #1"
    transformers.LlamaConfig(**WIDE).save_pretrained(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "8")
    found = sizing.size(folder.name, ["max_length=128", "gradient_accumulation_steps=64", "push_to_hub=true"])

    assert not found.fits
    assert found.parts[results.WEIGHTS] == pytest.approx(4 * found.parameters, rel=0.001)
    better = found.suggestion
    assert better.peak_bytes <= found.capacity_bytes == 24 * 2**30
    assert "FSDP" in better.hardware
    assert better.global_batch == found.global_batch == 64
    assert " ".join(better.overrides) in str(found)
    assert json.loads(json.dumps(found.as_json()))["suggestion"]["overrides"] == list(better.overrides)
    assert [path.name for path in tmp_path.rglob("*")] == [folder.name, "config.json"]


@pytest.mark.parametrize(
    ("word", "overrides", "message"),
    [
        ("train.py", [], "is a script"),
        ("qwen3-0.6b-stf", [], "qwen3-0.6b-sft"),
        (__file__.replace("rehearsal/test_sizing.py", "../LICENSE"), [], "neither a recipe"),
        ("qwen3-0.6b-sft", ["max_lenght=3"], "max_length"),
        ("qwen3-0.6b-sft", ["max_length=0"], "only lengths from"),
        ("qwen3-0.6b-sft", ["max_length=99999999999"], "only lengths from"),
        ("qwen3-0.6b-sft", ["per_device_train_batch_size=0"], "only values from"),
        ("qwen3-0.6b-grpo", ["sizing.prompt_tokens=many"], "must be a number"),
        ("qwen3-0.6b-grpo", ["sizing.prompt_tokens=0"], "must be a number"),
        ("qwen3-0.6b-grpo", ["sizing.prompt_token=5"], "sizing.prompt_tokens"),
    ],
)
def test_bad_input_is_refused_before_any_work(word, overrides, message):
    with pytest.raises(UsageError, match=message):
        sizing.size(word, overrides)


def refusal_of(folder):
    with pytest.raises(UsageError) as caught:
        worker.size("qwen3-0.6b-sft", [f"model_name_or_path={folder}"], 1)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "cannot read the config"),
        ('{"model_type": "resnet"}', "not a language model"),
        ('{"model_type": "llama", "quantization_config": {"quant_method": "awq"}}', "quantized by awq"),
    ],
)
def test_a_config_that_cannot_be_trained_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    assert message in processes.call(processes.NEURON, refusal_of, tmp_path).value


def test_every_recipe_has_its_row_in_the_docs():
    documented = {name: (cells[1], cells[-2]) for name, cells in benchmark.documented().items()}
    assert documented == {name: (str(catalog.resolve(name).hardware), "yes") for name in catalog.names()}


@pytest.mark.full
@pytest.mark.parametrize("name", catalog.names())
def test_every_recipe_fits_as_the_docs_say(name):
    found, _, resident = benchmark.size_in_a_process(name)
    assert found["fits"]
    documented = float(benchmark.documented()[name][-3])
    assert found["peak_bytes"] / results.GIB == pytest.approx(documented, rel=0.03, abs=0.1)
    assert resident < 4e9

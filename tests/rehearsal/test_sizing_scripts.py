"""`rehearse --shapes-only` on unchanged scripts, whose model folder holds no weights."""

import json

import pytest
import transformers

from neuron_hf.cli import commands
from neuron_hf.recipes import catalog, layout
from neuron_hf.rehearsal import sizing
from neuron_hf.rehearsal.sizing import script
from tests.rehearsal.test_sizing import WIDE
from tests.support import tiny

START = """
import peft, torch, transformers, trl
from datasets import Dataset

texts = [" ".join(["a"] * (10 + row % 50)) for row in range(400)]
"""
LORA = """
model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
config = trl.SFTConfig("out", max_length=48, per_device_train_batch_size=2, num_train_epochs=2, report_to="none")
lora = peft.LoraConfig(r=4, target_modules=r".*[qv]_proj")
trl.SFTTrainer(model, config, train_dataset=Dataset.from_dict({"text": texts}), peft_config=lora).train()
open("trained", "w")
"""
GRPO = """
config = trl.GRPOConfig("out", per_device_train_batch_size=2, num_generations=8, max_completion_length=16, max_steps=7,
    fsdp=True)
prompts, lora = Dataset.from_dict({"prompt": texts}), peft.LoraConfig()
trl.GRPOTrainer("model", lambda completions, **_: [], config, train_dataset=prompts, peft_config=lora).train()
"""
PLAIN = """
model = transformers.AutoModelForCausalLM.from_pretrained("model")
rows = [{"input_ids": [5] * 40, "labels": [5] * 40}] * 64
transformers.Trainer(model, transformers.TrainingArguments("out"), train_dataset=rows).train()
"""


@pytest.fixture
def rehearse(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    transformers.LlamaConfig(**WIDE, architectures=["LlamaForCausalLM"]).save_pretrained("model")
    tiny.make_tokenizer().save_pretrained("model")

    def rehearse(text, *options, is_refused=False):
        (tmp_path / "train.py").write_text(START + text)
        status, report = commands.main(["rehearse", "--shapes-only", *options, "train.py"]), tmp_path / "rehearsal"
        said = "".join(capsys.readouterr())
        assert status == (2 if is_refused else 0), said
        return said, is_refused or json.loads((report / "report.json").read_text())

    return rehearse


@pytest.mark.full
def test_a_script_is_sized_as_the_recipe_with_its_settings(rehearse, tmp_path):
    said, report = rehearse(LORA)
    same = ["max_length=48", "per_device_train_batch_size=2", "dtype=bfloat16", "use_peft=true", "lora_r=4"]
    expected = sizing.size("model", [*same, "lora_target_modules=[q_proj, v_proj]", "lora_dropout=0"])
    assert (report["peak_bytes"], report["parameters"]) == (expected.peak_bytes, expected.parameters)
    assert report["estimates"][0]["steps"] == 400 and report["data"]["share_over"] > 0.2
    assert "neuron-hf run --cores=1 train.py" in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "rehearsal", "train.py"]


@pytest.mark.full
def test_a_batch_that_needs_several_ranks_is_read_on_as_many(rehearse):
    _, report = rehearse(GRPO, "--ranks=4")
    assert (report["global_batch"], report["estimates"][0]["steps"], report["data"]["rows"]) == (8, 7, 400)
    assert "FSDP 4" in report["hardware"]


@pytest.mark.full
def test_a_script_that_does_not_fit_gets_settings_that_do(rehearse):
    said, report = rehearse(PLAIN)
    assert not report["fits"] and "every row has 40 tokens" in said
    assert all(f"--set={word}" in said for word in report["suggestion"]["overrides"])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (LORA.replace("LoraConfig(r=4, ", "IA3Config(feedforward_modules='none', "), "this is IA3"),
        pytest.param("", "calls no `Trainer.train`", marks=pytest.mark.full),
        pytest.param("open('missing.jsonl')", "missing.jsonl", marks=pytest.mark.full),
    ],
    ids=["another adapter", "no trainer", "a fault"],
)
def test_what_cannot_be_sized_is_refused_with_its_cause(rehearse, text, complaint):
    assert complaint in rehearse(text, is_refused=True)[0]


@pytest.mark.parametrize("name", catalog.names(catalog.PARTS["hardware"]))
def test_an_accelerate_config_stands_for_the_hardware_that_it_was_made_for(name):
    found = layout.lay_out(**script.hardware_of(catalog.ROOT / "accelerate" / f"{name}.yaml", None))
    assert found == catalog.resolve("qwen3-0.6b-sft", [f"hardware={name}"]).hardware

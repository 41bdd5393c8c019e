"""An exported folder is a plain model that computes what the trained one did."""

import os
from pathlib import Path

import peft
import pytest
import torch
import transformers

from neuron_hf.cli import commands
from tests.support import tiny

IDS = torch.arange(5, 25)[None]


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.make_model("llama").save_pretrained("base")
    tiny.make_tokenizer().save_pretrained("base")


def adapt(model, **options):
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options)
    (adapted := peft.get_peft_model(model, config).eval()).save_pretrained("run")
    return adapted(IDS).logits


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"task_type": "SEQ_CLS"}], ids=str)
def test_an_adapter_is_merged(options):
    scores = "task_type" in options
    kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    wanted = adapt(kind.from_pretrained("base", **({"num_labels": 1} if scores else {})), **options)
    assert commands.main(["export", "run", "out"]) == 0
    torch.testing.assert_close(kind.from_pretrained("out")(IDS).logits, wanted, atol=1e-4, rtol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == tiny.CHAT_TEMPLATE
    assert not list(Path("out").glob("adapter*"))


def test_added_tokens_are_kept():
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained("base"), tiny.make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    wanted = adapt(model)
    tokenizer.save_pretrained("run")
    assert commands.main(["export", "run", "out"]) == 0
    found = transformers.AutoModelForCausalLM.from_pretrained("out")(IDS).logits
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_whole_model_is_narrowed():
    assert commands.main(["export", "base", "out", "--dtype=bfloat16"]) == 0
    assert transformers.AutoModelForCausalLM.from_pretrained("out", dtype="auto").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent", "out"], "no adapter_config.json"),
        ([".", "out"], "Did you mean"),
        (["run", "base"], "is in use"),
        (["base", "out", "--base=base"], "Leave out --base"),
        (["run", "out", "--base=wide"], "size mismatch"),
        (["run", "out", "--base=/absent/model"], "--base"),
    ],
)
def test_a_slip_is_named_and_leaves_nothing(words, message, capsys):
    adapt(transformers.AutoModelForCausalLM.from_pretrained("base"))
    tiny.make_model("llama", hidden_size=64).save_pretrained("wide")
    assert commands.main(["export", *words]) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["base", "run", "wide"]

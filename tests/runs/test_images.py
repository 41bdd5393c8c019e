"""Vision-language models whose tower takes rows of patches: a tiny one, and SmolVLM with its real weights."""

import random

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from matplotlib import cbook
from PIL import Image

from neuron_hf.backend import real_compiler
from tests.matrix import parity, record
from tests.matrix.cell import Cell, training_arguments
from tests.support import processes, tiny
from tests.support.extras import needs_xla

pytestmark = pytest.mark.full

IMAGE, TOKENS_AN_IMAGE = 3, 4
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["ids"]) for row in rows], True, tiny.PAD)
    pixels = [torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(row["image"])) for row in rows]
    labels = ids.masked_fill(ids <= IMAGE, -100)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": labels,
        "pixel_values": torch.stack(pixels),
    }


def train_tiny():
    """Of three images, so that most batches show one several times."""
    torch.manual_seed(0)
    tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    parts = {"text_config": tiny.make_config("llama").to_dict(), "vision_config": tower}
    config = transformers.Idefics3Config(**parts, image_token_id=IMAGE, scale_factor=2, pad_token_id=tiny.PAD)
    rng, rows = random.Random(0), []
    for _ in range(24):
        text = rng.choices(range(5, tiny.VOCABULARY), k=rng.randint(2, 60))
        rows.append({"ids": [5, *[IMAGE] * TOKENS_AN_IMAGE, *text], "image": rng.randrange(3)})
    settings = {"optim": "sgd", "learning_rate": 0.1, "remove_unused_columns": False, "eval_strategy": "no"}
    args = transformers.TrainingArguments(**training_arguments(Cell("Trainer")) | settings)
    model = transformers.Idefics3ForConditionalGeneration(config)
    run = record.run(Cell("Trainer", build=lambda _: transformers.Trainer(model, args, collate, rows)))
    prompts = {name: x.to(model.device) for name, x in collate(rows[:1] * 2).items() if name != "labels"}
    return run, model.eval().generate(**prompts, max_new_tokens=8, suppress_tokens=[IMAGE]).tolist()


def check(ours, stock, output):
    errors = parity.errors_against(ours, stock)
    assert all(error <= parity.FP32_LIMITS[name] for name, error in errors.items()), errors
    assert ours.late_compiles == 0, output
    assert "EncoderLayer runs on packed tokens" in output and "LlamaDecoderLayer runs on packed tokens" in output
    assert "op by op" not in output, output


def test_a_tiny_model_with_repeated_images_matches_stock():
    (ours, text), output = processes.call(processes.NEURON, train_tiny)
    stock, expected = processes.call(processes.CPU, train_tiny).value
    check(ours, stock, output)
    assert text == expected


def verdicts_on_tiny():
    from neuron_hf.backend.emulator import xla

    train_tiny()
    return list(xla.verdicts.values())


@needs_xla
def test_its_graphs_agree_with_xla():
    verdicts = processes.call(processes.NEURON | {real_compiler.VARIABLE: "xla"}, verdicts_on_tiny).value
    assert verdicts and [verdict for verdict in verdicts if verdict.failed or verdict.left_out] == []


def photographs():
    """Matplotlib's sample images, whole and in parts."""
    whole = [Image.open(cbook.get_sample_data(name)).convert("RGB") for name in ("grace_hopper.jpg", "logo2.png")]
    return [*whole, whole[0].crop((0, 0, 512, 200))]


def train_smolvlm(kind):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    processor.image_processor.do_image_splitting = False  # or each is 13 images
    answers = ["A woman in a naval uniform, before a flag.", "A logo.", "A white cap with a badge on it."]
    rows = [
        {"images": [image], "prompt": [{"role": "user", "content": "What is this?" + " Be brief." * index}]}
        | ({"completion": [{"role": "assistant", "content": answers[index]}]} if kind == "SFT" else {})
        for index, image in enumerate(photographs())
    ]
    settings = {"max_steps": 3, "per_device_train_batch_size": 1, "optim": "sgd", "learning_rate": 0.02, "bf16": False}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings |= {"model_init_kwargs": {"dtype": "float32"}, "use_cpu": not hasattr(torch, "neuron")}
    extras = {"peft_config": peft.LoraConfig(target_modules=r".*text_model.*[qv]_proj")}
    if kind == "GRPO":
        settings |= {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 8}
        extras["reward_funcs"] = lambda completion_ids, **_: [sum(ids) % 7 for ids in completion_ids]
    args = getattr(trl, f"{kind}Config")("out", **settings)
    torch.manual_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        SMOLVLM, args=args, train_dataset=Dataset.from_list(rows), processing_class=processor, **extras
    )
    return record.run(Cell(kind, build=lambda _: trainer))


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_smolvlm_trains_on_real_images_as_stock_does(kind):
    ours, output = processes.call(processes.NEURON, train_smolvlm, kind)
    check(ours, processes.call(processes.CPU, train_smolvlm, kind).value, output)

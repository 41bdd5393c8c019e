import os
import random
import sys

import pytest
import torch

from neuron_hf import backend
from tests.support import processes, tiny

METRICS = ("loss", "grad_norm", "entropy", "mean_token_accuracy")


def train_three_steps(head):
    import transformers
    import trl
    from datasets import Dataset

    os.environ["NEURON_HF_HEAD"] = head
    programs = []

    class Count(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            programs.append(backend.counters().programs)

    draw = random.Random(0)
    texts = [" ".join(draw.choices(tiny.WORDS, k=length)) for length in (5, 9, 120, 100, 3, 70)]
    arguments = trl.SFTConfig(
        "out",
        max_steps=3,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model = tiny.make_model("gemma2", layers=1, final_logit_softcapping=2.0)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    data = Dataset.from_dict({"text": texts})
    trainer = trl.SFTTrainer(model, arguments, None, data, processing_class=tiny.make_tokenizer(), callbacks=[Count()])
    trainer.train()
    logged = [entry[name] for entry in trainer.state.log_history[:3] for name in METRICS]
    change = torch.cat([(weight.detach().cpu() - before[name]).flatten() for name, weight in model.named_parameters()])
    launches = sys.modules.get("neuron_hf.backend.emulator.nki.launches")
    return logged, change, programs, len(launches._programs) if launches else 0


def test_sft_on_the_nki_head_matches_the_default_with_no_late_compile():
    ours, default = (processes.call(processes.NEURON, train_three_steps, head) for head in ("nki", ""))
    (logged, change, programs, kernels), (expected, expected_change, _, default_kernels) = ours.value, default.value
    assert logged == pytest.approx(expected, rel=1e-4)
    assert (change - expected_change).norm() < 0.01 * expected_change.norm()
    assert programs == [programs[0]] * 3
    assert (kernels, default_kernels) == (2, 0)
    assert "rejected" not in ours.output

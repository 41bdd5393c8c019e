"""What a run says before its first step."""

import re
import runpy
import time

import pytest
import torch

from neuron_hf.shapes import warm_up
from tests.rehearsal import scripts
from tests.support import processes

OWN_LOSS = """
    class Mine(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)
    Mine(model, trl.SFTConfig(**common, max_steps=1, save_strategy="no"), None, rows("text"), None, tokenizer).train()
"""


def warm(quiet):
    warm_up.SECONDS_A_LINE = 0
    jobs = [lambda size=size: (torch.empty(size, device="neuron").exp(), time.sleep(0.1)) for size in (2, 3)]
    warm_up.run(jobs, torch.nn.Identity(), quiet)


@pytest.mark.parametrize(
    ("quiet", "pattern"),
    [(False, r"1/2 calls, 1 program.* \d\d:\d\d left"), (True, r"1 of 2 calls, 1 program.* about \d\d:\d\d left")],
)
def test_the_warm_up_shows_its_programs_and_the_time_left(quiet, pattern):
    output = processes.call(processes.NEURON, warm, quiet).output
    assert re.search(pattern, output) and "warm-up made 2 programs" in output


def train(body):
    runpy.run_path(scripts.write(body))


@pytest.mark.full
def test_the_plan_says_what_was_decided_and_why():
    output = processes.call(processes.NEURON, train, OWN_LOSS).output
    assert re.search(r"plan for 1 step on 1 core\n  planned shapes +\d+ tokens", output)
    assert "in the first steps, since Mine has its own `compute_loss`" in output

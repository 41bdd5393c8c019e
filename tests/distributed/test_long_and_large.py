"""Context and expert parallelism, in real processes, against stock TRL in one CPU process."""

import numpy as np
import pytest

from tests.distributed import jobs
from tests.distributed.jobs import Layout
from tests.distributed.test_layouts import ALL_LINEAR, TRAINERS, UNBALANCED, check
from tests.distributed.test_sharded_state import SAVES, resumed
from tests.matrix.cell import Cell
from tests.support import processes

ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
PACKING = {"packing": True, "max_length": 96}


def with_a_config(arguments):
    """As a script sets it, which TRL refuses for GRPO."""
    import dataclasses

    from accelerate import ParallelismConfig

    if not (args := arguments["args"]).use_cpu:
        sizes = ParallelismConfig(cp_size=2)
        arguments["args"] = dataclasses.replace(args, parallelism_config=sizes, generation_batch_size=None)


CASES = {
    "CP 2, SFT with packing and a window": (Cell("SFT", family="mistral", config=PACKING), Layout(cp_size=2)),
    "CP 2, DPO": (TRAINERS["DPO"], Layout(cp_size=2)),
    "CP 2, GRPO": (Cell("GRPO", config={"beta": 0.1}, customise=with_a_config), Layout(cp_size=2)),
    "CP 4, sinks and router losses": (Cell("SFT", family="gpt_oss"), Layout(cp_size=4)),
    "CP 2 x FSDP2 2, GRPO with LoRA": (Cell("GRPO", lora=ALL_LINEAR), Layout(shards=2, cp_size=2)),
    "CP 2 x TP 2, DPO with LoRA": (Cell("DPO", family="gemma2", lora=ALL_LINEAR), Layout(tp_size=2, cp_size=2)),
    "CP 2, Reward": (Cell("Reward"), Layout(cp_size=2)),
    "EP 2": (Cell("SFT", family="qwen3_moe", config=UNBALANCED), Layout(shards=2, ep_size=2)),
    "EP 2 of 4, biases": (Cell("SFT", family="gpt_oss", config=UNBALANCED), Layout(shards=4, ep_size=2)),
    "EP 4, LoRA on experts": (
        Cell("SFT", family="mixtral", config=UNBALANCED, lora=ON_EXPERTS),
        Layout(shards=4, ep_size=4),
    ),
    "EP 2 with CP 2, router losses": (Cell("SFT", family="mixtral"), Layout(cp_size=2, ep_size=2)),
}
IN_CI = {"CP 2, SFT with packing and a window"}


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in IN_CI else pytest.mark.full) for x in CASES])
def test_it_matches_one_process(name):
    check(*CASES[name])


@pytest.mark.full
@pytest.mark.parametrize("layout", [Layout(cp_size=2), Layout(shards=2, ep_size=2)], ids=["CP", "EP"])
def test_it_resumes_exactly(layout):
    cell = Cell("SFT", family="qwen3_moe", config=SAVES)
    halfway, unbroken, again = processes.call(processes.NEURON, resumed, cell, layout, layout).value
    assert not np.array_equal(halfway, unbroken)
    assert np.array_equal(unbroken, again)


def refusal(cell, layout):
    with pytest.raises(ValueError) as caught:
        jobs.build(cell, layout)
    return str(caught.value)


@pytest.mark.full
@pytest.mark.parametrize(
    ("cell", "layout", "named"),
    [
        (Cell("DPO", model={"num_attention_heads": 3, "num_key_value_heads": 3}), Layout(cp_size=2), "3 attention"),
        (Cell("SFT"), Layout(shards=2, ep_size=2), "no experts"),
        (Cell("GRPO", family="mixtral"), Layout(shards=2, ep_size=2), "Generation cannot"),
    ],
)
def test_what_cannot_work_is_refused_by_name(cell, layout, named):
    assert named in jobs.on_ranks(2, layout.variables, refusal, cell, layout).value[0]

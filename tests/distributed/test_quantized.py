"""TRL's trainers on quantized weights, in real processes, against stock TRL in one CPU process."""

import dataclasses
from functools import partial

import accelerate
import numpy as np
import peft
import pytest
import transformers
import trl

from neuron_hf.model import quantized
from tests.distributed import jobs
from tests.distributed.jobs import Layout
from tests.distributed.test_sharded_state import SAVES, resumed
from tests.matrix.cell import Cell
from tests.matrix.parity import FP32_LIMITS, at_most
from tests.support import processes
from tests.support.quantized import NF4, four_bits, rewrite

full = pytest.mark.full


def qlora(arguments, **options):
    arguments["quantization_config"] = four_bits(**NF4 | options)


def prepared_by_the_script(arguments):
    """From a checkpoint that is quantized already."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(arguments["model"], quantization_config=four_bits(), device_map="cpu").save_pretrained("../four_bits")
    accelerate.PartialState().wait_for_everyone()  # only the first rank writes
    model = peft.prepare_model_for_kbit_training(load("../four_bits"))
    transformers.set_seed(0)
    arguments["model"], arguments["args"].model_init_kwargs = (
        peft.get_peft_model(model, arguments.pop("peft_config")),
        None,
    )


def stored_as(kind, arguments):
    rewrite(arguments["model"], kind)
    if not arguments["args"].use_cpu:
        arguments["callbacks"] = [StaysQuantized()]


class StaysQuantized(transformers.TrainerCallback):
    def on_train_end(self, *_, model, **__):
        assert any(map(quantized.is_quantized, model.modules()))


QLORA = Cell("SFT", lora={"target_modules": "all-linear"}, customise=qlora)
UNBALANCED = {"router_aux_loss_coef": 0.0}  # that loss is no sum over ranks
MXFP4 = Cell("SFT", family="gpt_oss", model=UNBALANCED, lora={}, customise=partial(stored_as, "mxfp4"))
FP8 = Cell("SFT", family="qwen3_moe", model=UNBALANCED, lora={}, customise=partial(stored_as, "fp8"))
IN_FLOATS = dataclasses.replace(QLORA, customise=partial(qlora, bnb_4bit_quant_storage="float32"))
CASES = {
    "QLoRA": (QLORA, Layout()),
    "QLoRA, DP 2": (dataclasses.replace(QLORA, customise=prepared_by_the_script), Layout(replicas=2)),
    "QLoRA, DP 4, DPO": (dataclasses.replace(QLORA, trainer="DPO"), Layout(replicas=4)),
    "QLoRA, GRPO": (dataclasses.replace(QLORA, trainer="GRPO", config={"beta": 0.1}), Layout()),
    "QLoRA, FSDP2 2": (QLORA, Layout(shards=2)),
    "QLoRA in floats, FSDP2 2": (IN_FLOATS, Layout(shards=2)),
    "MXFP4, FSDP2 4": (MXFP4, Layout(shards=4)),
    "MXFP4, FSDP2 2, GRPO": (dataclasses.replace(MXFP4, trainer="GRPO"), Layout(shards=2)),
    "FP8, DP 2": (FP8, Layout(replicas=2)),
    "FP8, FSDP2 2": (FP8, Layout(shards=2)),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x == "QLoRA" else full) for x in CASES])
def test_a_job_matches_stock_and_compiles_nothing_late(name):
    errors, metrics, ranks, output = jobs.errors(*CASES[name])
    assert all(error <= FP32_LIMITS[kind] for kind, error in errors.items()), (errors, max(metrics, key=metrics.get))
    assert "takes the fixed path" in output and "row layout" not in output, output
    assert "the compiler rejected" not in output, output
    assert all(at_most(0, record.late_compiles) and at_most(0, record.fallbacks) for record, _ in ranks), output


@full
@pytest.mark.parametrize(
    ("cell", "layout"), [(QLORA, Layout(replicas=2)), (MXFP4, Layout(shards=2))], ids=["QLoRA", "MXFP4"]
)
def test_a_resumed_job_ends_on_the_same_weights(cell, layout):
    cell = dataclasses.replace(cell, config=SAVES)
    halfway, unbroken, again = processes.call(processes.NEURON, resumed, cell, layout, layout).value
    assert not np.array_equal(halfway, unbroken)
    assert np.array_equal(unbroken, again)


def test_four_bits_are_refused_with_a_server_and_with_sharding_at_load(tmp_path):
    args = trl.GRPOConfig(tmp_path, use_vllm=True, vllm_mode="server")
    with pytest.raises(ValueError, match=r"4-bit.*use_vllm=False"):
        trl.GRPOTrainer("unread", args=args, reward_funcs=[], quantization_config=four_bits())
    config = transformers.LlamaConfig()
    config.distributed_config = transformers.distributed.DistributedConfig(tp_size=2)
    with pytest.raises(ValueError, match=r"cannot split it.*fsdp=True"):
        transformers.modeling_utils.get_hf_quantizer(config, four_bits(), None, True, {})

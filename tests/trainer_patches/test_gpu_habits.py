import importlib
import re

import pytest
import torch
import transformers
import trl

from tests.support import processes, tiny
from tests.trainer_patches import runs

HABITS = {
    "fp16": True,
    "fp16_full_eval": True,
    "tf32": True,
    "use_liger_kernel": True,
    "optim": "paged_adamw_8bit",
    "ddp_backend": "nccl",
    "model_init_kwargs": {"attn_implementation": "flash_attention_2", "device_map": "cuda"},
}
both_ends = pytest.mark.parametrize("release", ["1.14.2", runs.NEWEST])


def runs_with_and_without_habits():
    sft = runs.curve(runs.train(**HABITS)), runs.curve(runs.train())
    grpo = runs.curve(runs.train("GRPO", use_vllm=True, vllm_mode="colocate")), runs.curve(runs.train("GRPO"))
    return sft, grpo, trl.SFTConfig(torch_compile_backend="inductor").torch_compile_backend


@both_ends
def test_each_habit_has_an_announced_equivalent(release):
    (sft, grpo, compiler), output = processes.call(runs.adapted(release), runs_with_and_without_habits)
    assert sft[0] == sft[1]
    assert grpo[0] == grpo[1]
    assert compiler == "neuron"
    announced = set(re.findall(r"\[neuron-hf\] ([\w ]+)\S*: (?:using|loading)", output))
    settings = {*HABITS, *HABITS["model_init_kwargs"], "colocated vLLM", "torch_compile_backend"}
    assert announced == settings - {"model_init_kwargs"}


def refusals():
    load, folder = transformers.AutoModelForCausalLM.from_pretrained, runs.saved_model()
    quantized = runs.saved_model(
        "quantized", quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True}
    )
    int8 = transformers.BitsAndBytesConfig(load_in_8bit=True)
    return [
        (runs.failure(trl.SFTConfig, deepspeed="zero3.json"), "deepspeed.*fsdp=True"),
        (runs.failure(trl.SFTConfig, optim="lion_8bit"), "lion_8bit.*adamw_torch_fused"),
        (runs.failure(trl.GRPOConfig, use_vllm=True, generation_kwargs={"stop": "."}), "colocate.*use_vllm=False"),
        (runs.failure(load, folder, quantization_config=int8), "LLM.int8.*other maths.*load_in_4bit"),
        (runs.failure(load, quantized), "LLM.int8.*checkpoint.*bfloat16"),
        (runs.failure(torch.cuda.current_device), r"no CUDA.*torch\.accelerator"),
    ]


@both_ends
def test_the_rest_fail_at_once_and_say_what_to_use(release):
    for error, expected in runs.value(runs.adapted(release), refusals):
        assert re.search(expected, error or ""), error


def configure_async(kind):
    getattr(importlib.import_module(f"trl.experimental.async_{kind.lower()}"), f"Async{kind}Config")()


@pytest.mark.parametrize(
    ("release", "kind"), [(runs.NEWEST, "Distillation"), pytest.param("1.15.0", "GRPO", marks=pytest.mark.full)]
)
def test_an_async_trainer_without_an_adapter_points_to_the_plain_one(release, kind):
    error = runs.value(runs.adapted(release), runs.failure, configure_async, kind)
    assert re.search(f"Async{kind}Trainer.*Use {kind}Trainer", error)


def attention_for(*families):
    make = transformers.AutoModelForCausalLM.from_config
    models = [make(tiny.make_config(family), attn_implementation="flash_attention_2") for family in families]
    return [model.config._attn_implementation for model in models]


def test_flash_attention_is_replaced_by_one_with_the_same_maths():
    assert runs.value(runs.adapted(), attention_for, "llama", "gemma2", "gpt_oss") == ["sdpa", "eager", "eager"]


def cpu_runs():
    args = trl.GRPOConfig(use_cpu=True, use_liger_kernel=True, use_vllm=True, optim="adamw_8bit", fp16=True)
    kept = args.use_liger_kernel, args.use_vllm, args.optim.value, args.fp16, args.pad_to_multiple_of
    model = transformers.AutoModelForCausalLM.from_pretrained(runs.saved_model(), device_map="auto")
    curves = [runs.curve(runs.train(kind, use_cpu=True, bf16=False)) for kind in ("SFT", "GRPO")]
    return kept, model.device.type, curves


def test_use_cpu_is_left_alone():
    result = processes.call(runs.adapted(), cpu_runs)
    assert result.value == runs.value(processes.CPU, cpu_runs)
    assert "[neuron-hf]" not in result.output

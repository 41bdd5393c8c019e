"""Rewrites the tables of docs/sizing.md: `python -m benchmarks.sizing accuracy | recipes [NAME ...]`."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from benchmarks import pages
from neuron_hf.recipes import catalog
from neuron_hf.rehearsal.sizing import results, worker
from tests.support import processes

LENGTH, PROMPT_TOKENS = 256, 96
DIMENSIONS = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "vocab_size": 2048, "layers": 3}
LORA = ("use_peft=true", "lora_target_modules=[q_proj, v_proj, up_proj]", "dtype=bfloat16")
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 128}
MANY_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 256}
GROUPS = ("num_generations=4", "per_device_train_batch_size=4", "max_completion_length=20", "beta=0.1")
SHARDED = ("hardware=2-cores", "hardware.dp_shard=all")
_PRINT_SIZING = """
import json, sys
from neuron_hf.rehearsal import sizing
print(json.dumps(sizing.size(sys.argv[1]).as_json()))
"""


class Case(NamedTuple):
    family: str
    overrides: tuple[str, ...] = ()
    dimensions: dict[str, int] | None = None
    trainer: str = "sft"


CASES = {
    "Qwen3, fp32 with bf16 autocast": Case("qwen3"),
    "Llama, tied, LoRA on bf16, no checkpointing": Case("llama", (*LORA, "gradient_checkpointing=false")),
    "Qwen3-MoE": Case("qwen3_moe", dimensions=EXPERTS),
    "Mistral, a window and many heads": Case("mistral", dimensions=MANY_HEADS),
    "Qwen3, DPO": Case("qwen3", trainer="dpo"),
    "Qwen3, GRPO with a reference": Case("qwen3", GROUPS, trainer="grpo"),
    "Qwen3, GRPO with its peak in generation": Case(
        "qwen3", (*GROUPS, "gradient_accumulation_steps=12"), MANY_HEADS, "grpo"
    ),
    "LFM2, row layout": Case("lfm2"),
    "Qwen3, DP 2": Case("qwen3", ("hardware=2-cores",)),
    "Qwen3, FSDP 2": Case("qwen3", SHARDED),
    "Qwen3, TP 2": Case("qwen3", (*SHARDED, "hardware.tp=2")),
    "Llama, LoRA, FSDP 2 x TP 2": Case("llama", (*LORA, "hardware=4-cores-fsdp", "hardware.tp=2")),
}


def write_recipe(case: Case) -> str:
    """A small random model and full-length text, in the working folder."""
    from tests.support import tiny

    tiny.make_model(case.family, **DIMENSIONS | (case.dimensions or {})).save_pretrained("model")
    tiny.make_tokenizer().save_pretrained("model")
    draw = random.Random(0)
    columns = {
        "sft": {"text": LENGTH},
        "dpo": {"prompt": 1, "chosen": LENGTH, "rejected": LENGTH},
        "grpo": {"prompt": PROMPT_TOKENS},
    }[case.trainer]
    rows = [{name: " " + " ".join(draw.choices(tiny.WORDS, k=n)) for name, n in columns.items()} for _ in range(48)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = {"trainer": case.trainer, "model_name_or_path": "model", "dataset_name": "data.jsonl", "bf16": True}
    keys |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 3, "save_strategy": "no"}
    keys |= {"reward_funcs": ["benchmarks.sizing.reward"]} if case.trainer == "grpo" else {"max_length": LENGTH}
    Path("job.yaml").write_text(yaml.safe_dump(keys))
    return "job.yaml"


def reward(completion_ids: list[list[int]], **_: Any) -> list[int]:
    return [sum(ids) % 3 for ids in completion_ids]


def train(*overrides: str) -> None:
    """With real weights and data, from loading on. The first rank writes down its peak."""
    import torch

    from neuron_hf.recipes import data, runner

    os.environ["NEURON_HF_RECOMPUTE"] = "1"  # as in sizing, which leaves out what is kept in spare memory
    recipe = catalog.resolve("job.yaml", overrides)
    runner.build_trainer(recipe, runner.parse(recipe), data.load(recipe)["train"]).train()
    if os.environ.get("RANK", "0") == "0":
        Path("peak").write_text(str(torch.neuron.max_memory_allocated()))


def compare(name: str) -> tuple[results.Sizing, int]:
    """What shapes alone give, and the emulator's peak. It needs a fresh process with the emulator."""
    path = write_recipe(case := CASES[name])
    sizing, recipe = worker.size(path, case.overrides, PROMPT_TOKENS), catalog.resolve(path, case.overrides)
    if recipe.hardware.cores == 1:
        train(*case.overrides)
    else:
        Path("launch.yaml").write_text(yaml.safe_dump(recipe.accelerate_config))
        with socket.create_server(("127.0.0.1", 0)) as free:
            options = ["--config_file=launch.yaml", f"--main_process_port={free.getsockname()[1]}"]
        job = ["-m", "benchmarks.sizing", "train", *case.overrides]
        subprocess.run([sys.executable, "-m", "accelerate.commands.launch", *options, *job], check=True)
    return sizing, int(Path("peak").read_text())


def size_in_a_process(name: str) -> tuple[dict[str, Any], float, int]:
    """The result, and the CPU seconds and the largest resident bytes of the processes behind it."""
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen([sys.executable, "-c", _PRINT_SIZING, name], stdout=output)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise RuntimeError(f"{name} could not be sized")
        output.seek(0)
        return json.load(output), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def accuracy() -> None:
    rows = []
    for name in CASES:
        sizing, measured = processes.call(processes.NEURON, "benchmarks.sizing:compare", name).value
        share = sizing.parts.get(results.ACTIVATIONS, 0) / sizing.peak_bytes
        sizes = (f"{size / 2**20:.2f}" for size in (sizing.peak_bytes, measured))
        rows.append([name, f"{share:.0%}", *sizes, f"{sizing.peak_bytes / measured - 1:+.1%}"])
        print(*rows[-1], sep="  ", flush=True)
    header = ["Job", "Activations' share", "Shapes only, MiB", "Emulator, MiB", "Error"]
    pages.replace_section("sizing.md", "accuracy", pages.table(header, rows))


def documented() -> dict[str, list[str]]:
    """The cells of each recipe's row."""
    rows = re.findall(r"^\| (`.*) \|$", (pages.DOCS / "sizing.md").read_text(), re.MULTILINE)
    return {row.split("`")[1]: row.split(" | ") for row in rows}


def recipes(*names: str) -> None:
    """Rows of other recipes than those named stay as they are."""
    groups = {
        "Weights": (results.WEIGHTS, results.OTHER_MODELS),
        "Gradients, optimizer": (results.GRADIENTS, results.OPTIMIZER),
        "Gathered, buffers": (results.COLLECTIVES,),
        "Activations, head": (results.ACTIVATIONS, results.HEAD),
        "Generation": (results.CACHE, results.GENERATION),
    }
    for name in names or catalog.names():
        sizing, seconds, resident = size_in_a_process(name)
        parts = [sum(sizing["parts"].get(part, 0) for part in group) for group in groups.values()]
        sizes = [f"{size / results.GIB:.1f}" for size in (*parts, sizing["peak_bytes"])]
        cost = f"{seconds:.0f} s, {resident / 1e9:.1f} GB"
        rows = documented()
        rows[name] = [f"`{name}`", sizing["hardware"], *sizes, "yes" if sizing["fits"] else "**no**", cost]
        print(*rows[name], sizing["suggestion"] or "", sep="  ", flush=True)
        header = ["Recipe", "Hardware", *groups, "Peak", "Fits", "Cost of sizing"]
        table = pages.table(header, [rows[each] for each in catalog.names() if each in rows])
        method = f"The cost is CPU time and the largest process's resident memory, on {pages.processor()}."
        pages.replace_section("sizing.md", "recipes", f"{table}\n\n{method}")


if __name__ == "__main__":
    commands: dict[str, Any] = {"accuracy": accuracy, "recipes": recipes, "train": train}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])

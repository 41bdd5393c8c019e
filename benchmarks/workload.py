"""The workload behind our counts: a plain TRL run of a random Qwen3 on text with the lengths of chat data."""

import contextlib
import random
import time
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

from neuron_hf import backend
from neuron_hf.backend import Counters, Program
from neuron_hf.trainer_patches.trainer.fixed import eligibility
from neuron_hf.training import arithmetic
from tests.support import tiny

TRAINERS = ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation")
SMALL = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": 512, "initializer_range": 0.02}
PROMPT_MEDIAN, ANSWER_MEDIAN, LONGEST_TEXT, ROWS = 100, 150, 500, 202
LONG_RUN = 10_000
SETTLING_STEPS = 2


@dataclass(frozen=True)
class Workload:
    trainer: str = "SFT"
    steps: int = 20
    announced_steps: int | None = None  # the run's length as the planner sees it
    layers: int = 4
    sizes: dict[str, Any] = field(default_factory=dict)  # of the model, where they differ from SMALL
    config: dict[str, Any] = field(default_factory=dict)
    text_length: int | None = None  # of every prompt and answer, in place of the chat lengths
    given_completions: bool = False  # leaves generation out of the counts
    rows: int = ROWS


@dataclass(frozen=True)
class Figures:
    total: Counters
    late_compiles: int
    a_step: dict[str, float]  # counters, CPU seconds, FLOPs by dtype, tokens and slots, after the run has settled
    graph_nodes: int
    peak_bytes: int


def make_dataset(workload: Workload) -> Dataset:
    rng = random.Random(0)

    def text(median: int) -> str:
        length = workload.text_length or min(max(2, int(median * rng.lognormvariate(0, 0.8))), LONGEST_TEXT)
        return " " + " ".join(rng.choices(tiny.WORDS, k=length))

    answers = {
        "SFT": ["completion"],
        "KTO": ["completion"],
        "DPO": ["chosen", "rejected"],
        "Reward": ["chosen", "rejected"],
    }
    rows = [
        {"prompt": text(PROMPT_MEDIAN)} | {column: text(ANSWER_MEDIAN) for column in answers.get(workload.trainer, [])}
        for _ in range(ROWS)
    ]
    rows = [row | {"label": rng.random() < 0.5} if workload.trainer == "KTO" else row for row in rows]
    return Dataset.from_list((rows * -(-workload.rows // ROWS))[: workload.rows])


def build(workload: Workload) -> Any:
    def saved(folder: str, **options: Any) -> str:
        tiny.make_model("qwen3", workload.layers, **SMALL | workload.sizes, **options).save_pretrained(folder)
        return folder

    config = {"output_dir": "out", "max_steps": workload.announced_steps or workload.steps, "bf16": True}
    config |= {"per_device_train_batch_size": 4, "learning_rate": 1e-3}
    config |= {"logging_steps": 5, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    extras: dict[str, Any] = {}
    if workload.trainer in ("GRPO", "RLOO"):
        config |= {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 32}
        extras["reward_funcs"] = lambda completion_ids, **_: [sum(ids) % 3 for ids in completion_ids]
    if workload.trainer == "Distillation":
        config["max_completion_length"] = 32
        extras["teacher_model"] = saved("teacher", seed=1)
    trainer = getattr(trl, f"{workload.trainer}Trainer")(
        model=saved("model", scalar_head=workload.trainer == "Reward"),
        args=getattr(trl, f"{workload.trainer}Config")(**config | workload.config),
        train_dataset=make_dataset(workload),
        processing_class=tiny.make_tokenizer(),
        **extras,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if workload.given_completions:
        trainer.model.generate = _random_completions
    return trainer


def _random_completions(input_ids: Any, generation_config: Any, **_: Any) -> Any:
    completions = torch.randint(5, tiny.VOCABULARY, (len(input_ids), generation_config.max_new_tokens))
    return torch.cat([input_ids, completions.to(input_ids.device)], 1)


class Meter(transformers.TrainerCallback):
    def __init__(self, trainer: Any, steps: int) -> None:
        self.trainer, self.steps = trainer, steps
        self.slots = 0
        self.marks: list[dict[str, float]] = []

    def count_slots(self, module: Any, args: Any) -> None:
        self.slots += args[0].numel()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        tokens = state.num_input_tokens_seen or self.trainer._total_train_tokens
        own = {"seconds": time.process_time(), "tokens": tokens, "slots": self.slots}
        if not eligibility.refusal(self.trainer):
            own |= arithmetic.so_far()
        self.marks.append(backend.counters()._asdict() | own | _flops_by_dtype(backend.programs()))
        control.should_training_stop |= state.global_step >= self.steps


def _flops_by_dtype(programs: list[Program]) -> dict[str, float]:
    in_bf16 = sum(program.launches * program.flops.get("bfloat16", 0) for program in programs)
    return {"bf16_flops": in_bf16, "fp32_flops": backend.counters().flops - in_bf16}


def measure(workload: Workload) -> Figures:
    """Run it in this process, which must be fresh and have the emulator."""
    trainer = build(workload)
    meter = Meter(trainer, workload.steps)
    if workload.trainer == "SFT" and eligibility.refusal(trainer):  # a hook would take the run off the fixed path
        trainer.model.get_input_embeddings().register_forward_pre_hook(meter.count_slots)
    trainer.add_callback(meter)
    trainer.train()
    settled, last = meter.marks[SETTLING_STEPS - 1], meter.marks[-1]
    a_step = {name: (last[name] - settled.get(name, 0)) / (workload.steps - SETTLING_STEPS) for name in last}
    nodes = sum(program.nodes for program in backend.programs())
    late = int(last["programs"] - settled["programs"])
    return Figures(backend.counters(), late, a_step, nodes, torch.neuron.max_memory_allocated())


def seconds_to_first_step(workload: Workload) -> float:
    """CPU time from `train()` on. TRL has prepared the dataset before that, as it does for stock."""

    class Stop(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            raise StopIteration

    trainer = build(workload)
    trainer.add_callback(Stop())
    start = time.process_time()
    with contextlib.suppress(StopIteration):
        trainer.train()
    return time.process_time() - start

"""The runs of stock TRL that have been timed on a real Trn2, replayed on the emulator to count what they asked of it.

Qwen3-0.6B is too large to run here. Programs are counted on a narrow model of one layer, since layers share them. The
other counts are linear in the number of layers, in their width and in the vocabulary, so they are taken at four small
sizes and extended to the real one.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace

import torch
import transformers
from datasets import Dataset

from benchmarks.workload import Meter, Workload, build
from neuron_hf import backend
from tests.support import processes, tiny

Counts = dict[str, float]

# An eighth of Qwen3-0.6B's heads and MLP, and a 56th of its vocabulary.
QWEN3 = {"hidden_size": 1024, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
QWEN3 |= {"intermediate_size": 384, "vocab_size": 2713}
LAYERS, WIDTH_SHARE, VOCABULARY_SHARE = 28, 8, 56
# Assumed, since the guide does not give them: the batch that it says fits, and the lengths of its two datasets.
BATCH, MAX_LENGTH, CHAT_MEDIAN, PROMPT_MEDIAN, SPREAD = 4, 1024, 800, 100, 0.7
SFT = Workload(layers=1, config={"max_length": MAX_LENGTH, "per_device_train_batch_size": BATCH})
GRPO = Workload(
    "GRPO",
    layers=1,
    config={"per_device_train_batch_size": 16, "num_generations": 8, "max_completion_length": 128}
    | {"cache_implementation": "static", "model_init_kwargs": {"dtype": "bfloat16"}}
    | {"generation_kwargs": {"min_new_tokens": 128}},
)
_WIDER = {name: 2 * QWEN3[name] for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size")}
_THREADS = {"OMP_NUM_THREADS": "1"}
_ONE_THREAD = processes.STOCK_ON_NEURON | _THREADS
_WORK = ("bf16_flops", "fp32_flops", "moved_bytes", "transferred_bytes", "launches", "graph_launches", "syncs")


def count_all() -> dict[str, Counts]:
    """Each entry holds either the work of one step, or what one stretch of a run compiled."""
    batch = [MAX_LENGTH] * (BATCH - 1) + [CHAT_MEDIAN]  # with padding, and so with a mask
    compiled = _configured(SFT, torch_compile=True)
    offloaded = _configured(SFT, activation_offloading=True, gradient_checkpointing=False)
    chats, prompts = _lengths(CHAT_MEDIAN, 20 * BATCH), _lengths(PROMPT_MEDIAN, 2 * 6)
    padded, unpadded = (_steps(_configured(SFT, pad_to_multiple_of=to), chats) for to in (128, None))
    two_shapes = _steps(SFT, batch + [length - 128 for length in batch])
    two_buckets = _steps(GRPO, [100, 90, 200, 190])
    any_prompts = _steps(_configured(GRPO, pad_to_multiple_of=None), prompts)
    return {
        "SFT step": _full_size_step(SFT, batch),
        "compiled SFT step": _full_size_step(compiled, batch),
        "offloaded SFT step": _full_size_step(offloaded, batch),
        "GRPO step": _full_size_step(GRPO, [100, 90]),
        "new shape": _compiled(two_shapes[1:]),
        "padded SFT": _compiled(padded),
        "unpadded SFT": _compiled(unpadded),
        "first compiled step": _compiled(_steps(compiled, batch)),
        "new prompt bucket": _compiled(two_buckets[1:]),
        "unpadded GRPO step": _compiled(any_prompts[1:], over=len(any_prompts) - 1),
        "AWS's tutorial": processes.call(_ONE_THREAD, count_tutorial).value,
    }


def best_grpo_step() -> Counts:
    """neuron-hf on one of a node's 64 cores, which share 256 completions. Launches are not linear in the depth."""
    workload = _configured(GRPO, per_device_train_batch_size=4, num_generations=4, cache_implementation=None)
    workload = replace(workload, layers=LAYERS, announced_steps=1000)
    sizes = [QWEN3, QWEN3 | _WIDER, QWEN3 | {"vocab_size": 2 * QWEN3["vocab_size"]}]
    base, wider, wordier = (
        processes.call(processes.NEURON | _THREADS, count_steps, replace(workload, sizes=each), [100] * 2).value[-1]
        for each in sizes
    )
    more = {name: (WIDTH_SHARE - 1) * (wider[name] - base[name]) for name in _WORK}
    return {name: base[name] + more[name] + (VOCABULARY_SHARE - 1) * (wordier[name] - base[name]) for name in _WORK}


def _configured(workload: Workload, **config: object) -> Workload:
    return replace(workload, config=workload.config | config)


def _lengths(median: int, count: int) -> list[int]:
    rng = random.Random(0)
    return [min(MAX_LENGTH, round(median * rng.lognormvariate(0, SPREAD))) for _ in range(count)]


def _compiled(steps: Sequence[Counts], over: int = 1) -> Counts:
    programs, graphs, nodes = (
        sum(step[name] for step in steps) / over for name in ("programs", "graphs", "graph_nodes")
    )
    return {"op_programs": programs - graphs, "graphs": graphs, "graph_nodes": nodes}


def _full_size_step(workload: Workload, lengths: list[int]) -> Counts:
    times_needed = [
        (replace(workload, sizes=QWEN3, layers=2), LAYERS - 1),
        (replace(workload, sizes=QWEN3 | _WIDER), LAYERS * (WIDTH_SHARE - 1)),
        (replace(workload, sizes=QWEN3 | {"vocab_size": 2 * QWEN3["vocab_size"]}), VOCABULARY_SHARE - 1),
    ]
    (base,) = _steps(replace(workload, sizes=QWEN3), lengths)
    larger = [(_steps(each, lengths)[0], times) for each, times in times_needed]
    return {name: base[name] + sum(times * (step[name] - base[name]) for step, times in larger) for name in _WORK}


def _steps(workload: Workload, lengths: list[int]) -> list[Counts]:
    return processes.call(_ONE_THREAD, count_steps, workload, lengths).value


def count_steps(workload: Workload, lengths: list[int]) -> list[Counts]:
    """What each step adds, on examples of these lengths in this order. It needs a fresh process."""
    is_sft = workload.trainer == "SFT"
    config = workload.config
    steps = len(lengths) // (BATCH if is_sft else config["per_device_train_batch_size"] // config["num_generations"])
    order = {"train_sampling_strategy": "sequential"} if is_sft else {"shuffle_dataset": False}
    trainer = build(_configured(replace(workload, steps=steps), **order))
    rng = random.Random(0)
    if is_sft:
        rows = [rng.choices(range(5, tiny.VOCABULARY), k=length) for length in lengths]
        trainer.train_dataset = Dataset.from_dict({"input_ids": rows, "labels": rows})
    else:
        trainer.train_dataset = Dataset.from_dict({"prompt": [" ".join(rng.choices(tiny.WORDS, k=k)) for k in lengths]})
    trainer.add_callback(meter := _NodeMeter(trainer, steps))
    trainer.train()
    return [
        {name: after[name] - before.get(name, 0) for name in after} for before, after in itertools.pairwise(meter.marks)
    ]


class _NodeMeter(Meter):
    def on_step_end(self, *args: object, **kwargs: object) -> None:
        super().on_step_end(*args, **kwargs)
        self.marks[-1]["graph_nodes"] = sum(program.nodes for program in backend.programs())

    on_train_begin = on_step_end


def count_tutorial() -> Counts:
    """The eager loop of AWS's tutorial "Train a simple model on Neuron", with a smaller GPT-2."""
    config = transformers.GPT2Config(n_layer=4, n_head=8, n_embd=64, vocab_size=509, n_positions=512)
    model = transformers.GPT2LMHeadModel(config).to(backend.DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        ids = torch.randint(config.vocab_size, (1, config.n_positions)).to(backend.DEVICE)
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
    return {"op_programs": backend.counters().programs, "graphs": 0, "graph_nodes": 0}

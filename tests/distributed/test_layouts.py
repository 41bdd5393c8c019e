"""Each layout, in real processes, against stock TRL in one CPU process at the same global batch."""

import accelerate
import pytest
import transformers

from tests.distributed import jobs
from tests.distributed.jobs import Layout
from tests.matrix.cell import Cell
from tests.matrix.parity import FP32_LIMITS, at_most

LAYOUTS = {
    "DP 2": Layout(replicas=2),
    "DP 4": Layout(replicas=4),
    "FSDP2 2": Layout(shards=2),
    "FSDP2 4": Layout(shards=4),
    "TP 2": Layout(tp_size=2),
    "TP 4": Layout(tp_size=4),
    "HSDP 2x2": Layout(replicas=2, shards=2),
    "FSDP2 2 x TP 2": Layout(shards=2, tp_size=2),
}
FOUR_KV_HEADS = {"num_key_value_heads": 4}
TRAINERS = {
    "SFT": Cell("SFT", model=FOUR_KV_HEADS),
    # At the usual rate one margin is 2e-6, and rounding decides whether that row counts as right.
    "DPO": Cell("DPO", family="llama", model=FOUR_KV_HEADS, config={"learning_rate": 2e-3}),
    "GRPO": Cell("GRPO", model=FOUR_KV_HEADS, config={"beta": 0.1}),
}
IN_CI = {("SFT", "DP 2"), ("DPO", "FSDP2 2"), ("GRPO", "TP 2")}


def loaded_by_the_script(arguments):
    arguments["model"] = transformers.AutoModelForCausalLM.from_pretrained(arguments["model"])
    arguments["args"].model_init_kwargs = None


def with_distributed_config(arguments):
    from transformers.distributed import DistributedConfig

    layout = {} if arguments["args"].use_cpu else {"distributed_config": DistributedConfig(fsdp_size=2, tp_size=2)}
    arguments["model"] = transformers.AutoModelForCausalLM.from_pretrained(arguments["model"], **layout)
    arguments["args"].model_init_kwargs = None


def with_an_accelerator(arguments):
    accelerate.Accelerator()


def without_labels_on_one_rank(arguments):
    """The second rank's rows of the first batch are all prompt."""
    rows = [{"input_ids": list(range(5, 25 + row))} for row in range(24)]
    for index, row in enumerate(rows):
        row["labels"] = [-100] * len(row["input_ids"]) if 4 <= index < 8 else row["input_ids"]
    arguments["train_dataset"] = type(arguments["train_dataset"]).from_list(rows)
    arguments["eval_dataset"] = arguments["train_dataset"].select(range(11))
    arguments["args"].train_sampling_strategy = "sequential"
    arguments["args"].dataset_kwargs = {"skip_prepare_dataset": True}


def on_a_shared_disk(arguments):
    """TRL's first rank writes the reference's log-probs beside the dataset, for the others to read."""
    for name in ("train_dataset", "eval_dataset"):
        with arguments["args"].main_process_first():
            if arguments["args"].process_index == 0:
                arguments[name].save_to_disk(f"../{name}")
            arguments[name] = arguments[name].load_from_disk(f"../{name}")


PRECOMPUTES = {"precompute_ref_log_probs": True}
THREE_EXPERTS = {"num_local_experts": 3}
UNBALANCED = {"router_aux_loss_coef": 0.0}  # each rank balances its own tokens, as in stock
ALL_LINEAR = {"target_modules": "all-linear"}
UNEVEN = {"vocab_size": 203, "attention_bias": True, "mlp_bias": True}
SPECIAL = {
    "LoRA, FSDP2 x TP": (Cell("DPO", family="llama", lora=ALL_LINEAR), Layout(shards=2, tp_size=2)),
    "accumulation": (Cell("SFT", family="llama", config={"gradient_accumulation_steps": 3}), Layout(shards=2)),
    "a rank without labels": (Cell("SFT", customise=without_labels_on_one_rank), Layout(shards=2)),
    "sharded by Accelerate": (Cell("DPO", family="llama", customise=loaded_by_the_script), Layout(shards=2)),
    "LoRA by Accelerate": (Cell("GRPO", lora=ALL_LINEAR, customise=loaded_by_the_script), Layout(shards=2)),
    "biases, odd vocabulary": (Cell("SFT", family="llama", model=UNEVEN), Layout(shards=2, tp_size=2)),
    "precomputed reference": (Cell("DPO", config=PRECOMPUTES, customise=on_a_shared_disk), Layout(tp_size=2)),
    "experts": (Cell("SFT", family="qwen3_moe", config=UNBALANCED), Layout(shards=2)),
    "uneven experts": (Cell("SFT", family="mixtral", model=THREE_EXPERTS, config=UNBALANCED), Layout(shards=2)),
    "Gemma 2": (Cell("SFT", family="gemma2"), Layout(tp_size=2)),
    "KTO": (Cell("KTO"), Layout(tp_size=2)),
    "KTO, FSDP2": (Cell("KTO", config={"loss_type": "apo_zero_unpaired"}), Layout(shards=2)),
    "Reward": (Cell("Reward"), Layout(shards=2, tp_size=2)),
    "Reward, LoRA": (Cell("Reward", lora=ALL_LINEAR | {"task_type": "SEQ_CLS"}), Layout(shards=2)),
    "PiSSA": (Cell("SFT", lora={"init_lora_weights": "pissa"}), Layout(shards=2)),
    "an Accelerator of its own": (Cell("DPO", customise=with_an_accelerator), Layout(shards=2)),
    "RLOO": (Cell("RLOO"), Layout(shards=2)),
    "Distillation": (Cell("Distillation", family="llama"), Layout(tp_size=2)),
    # Stock averages the ranks' own means in evaluation, which is not the mean of the batch.
    "Distillation, FSDP2": (Cell("Distillation", config={"eval_strategy": "no"}), Layout(shards=2)),
}


def check(cell, layout, **options):
    errors, by_metric, ranks, output = jobs.errors(cell, layout, **options)
    assert "takes the fixed path" in output
    assert "the compiler rejected" not in output
    assert {name: error for name, error in by_metric.items() if error > FP32_LIMITS["metrics"]} == {}
    assert all(error <= FP32_LIMITS[name] for name, error in errors.items()), errors
    assert all(at_most(0, record.late_compiles) and at_most(0, record.fallbacks) for record, _ in ranks)
    samples = [sampled for _, sampled in ranks]
    if samples[0]:
        assert all(sampled == samples[rank - rank % layout.group] for rank, sampled in enumerate(samples))


@pytest.mark.parametrize(
    ("trainer", "layout"),
    [
        pytest.param(trainer, layout, marks=() if (trainer, layout) in IN_CI else pytest.mark.full)
        for trainer in TRAINERS
        for layout in LAYOUTS
    ],
)
def test_a_layout_matches_one_process(trainer, layout):
    check(TRAINERS[trainer], LAYOUTS[layout])


@pytest.mark.full
@pytest.mark.parametrize("name", SPECIAL)
def test_a_special_case_matches_one_process(name):
    check(*SPECIAL[name])


@pytest.mark.full
def test_a_model_loaded_with_distributed_config_matches_one_process():
    check(Cell("SFT", customise=with_distributed_config), Layout(shards=2, tp_size=2), by_accelerate=False)

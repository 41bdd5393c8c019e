"""Teach a model to state the sum when asked for one. This is a plain TRL script: it runs on a GPU, a CPU or Trainium.

    python examples/grpo/train.py
    python examples/grpo/train.py --model_name_or_path Qwen/Qwen3-0.6B --dataset_name my-org/sums --max_steps 500

A dataset needs a `prompt` and an `answer` column. Any argument of GRPOConfig or ModelConfig is a flag.
"""

import itertools
import random
import re

from datasets import Dataset, load_dataset
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config

DEFAULTS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "output_dir": "outputs/grpo",
    "max_steps": 12,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 16,
    "num_generations": 8,
    "num_generations_eval": 4,
    "max_completion_length": 12,
    "learning_rate": 2e-5,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 6,
    "eval_on_start": True,
    "save_strategy": "no",
    "report_to": "none",
}
HELD_OUT = 16


def make_sums() -> tuple[Dataset, Dataset]:
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
        for a, b in itertools.product(range(1, 10), repeat=2)
    ]
    random.Random(0).shuffle(rows)
    return Dataset.from_list(rows[HELD_OUT:]), Dataset.from_list(rows[:HELD_OUT])


def states_answer(completions: list, answer: list, **_) -> list[float]:
    texts = [reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions]
    return [
        float(re.search(rf"(?<!\w){re.escape(str(wanted))}(?!\w)", text) is not None)
        for text, wanted in zip(texts, answer, strict=True)
    ]


def main() -> None:
    parser = TrlParser((ScriptArguments, GRPOConfig, ModelConfig))
    parser.set_defaults(**DEFAULTS)
    data, config, model = parser.parse_args_and_config()
    config.model_init_kwargs = {"dtype": model.dtype, "revision": model.model_revision} | (
        config.model_init_kwargs or {}
    )

    if data.dataset_name:
        splits = load_dataset(data.dataset_name, name=data.dataset_config, streaming=data.dataset_streaming)
        train, held_out = splits[data.dataset_train_split], splits.get(data.dataset_test_split)
    else:
        train, held_out = make_sums()
    if held_out is None:
        config.eval_strategy, config.eval_on_start = "no", False

    trainer = GRPOTrainer(
        model=model.model_name_or_path,
        reward_funcs=states_answer,
        args=config,
        train_dataset=train,
        eval_dataset=held_out if config.eval_strategy != "no" or config.eval_on_start else None,
        peft_config=get_peft_config(model),
    )
    trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()

"""Fine-tune a model to answer in JSON. This is a plain TRL script: it runs on a GPU, a CPU or Trainium.

    python examples/sft/train.py
    python examples/sft/train.py --model_name_or_path Qwen/Qwen3-0.6B --dataset_name trl-lib/Capybara --max_steps 500

Any argument of SFTConfig or ModelConfig is a flag.
"""

import json
import random

from datasets import Dataset, load_dataset
from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser, get_peft_config

DEFAULTS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "output_dir": "outputs/sft",
    "max_steps": 20,
    "per_device_train_batch_size": 8,
    "learning_rate": 1e-4,
    "logging_steps": 2,
    "save_strategy": "no",
    "report_to": "none",
}
ITEMS = ["apples", "candles", "notebooks", "pairs of socks", "tins of green tea", "rolls of tape", "bicycle tyres"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
ORDERS = [
    "Please send {count} {item} by {day}.",
    "We have run out of {item}. Could we have {count} more on {day}?",
    "For {day}: {count} {item}, thanks.",
]


def make_orders(rows: int, seed: int) -> Dataset:
    rng = random.Random(seed)

    def example() -> dict:
        order = {"item": rng.choice(ITEMS), "count": rng.randint(2, 99), "day": rng.choice(DAYS)}
        return {
            "prompt": [{"role": "user", "content": rng.choice(ORDERS).format(**order)}],
            "completion": [{"role": "assistant", "content": json.dumps(order)}],
        }

    return Dataset.from_list([example() for _ in range(rows)])


def main() -> None:
    parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig))
    parser.set_defaults(**DEFAULTS)
    data, config, model = parser.parse_args_and_config()
    config.model_init_kwargs = {"dtype": model.dtype, "revision": model.model_revision} | (
        config.model_init_kwargs or {}
    )

    if data.dataset_name:
        splits = load_dataset(data.dataset_name, name=data.dataset_config, streaming=data.dataset_streaming)
    else:
        splits = {data.dataset_train_split: make_orders(512, seed=0), data.dataset_test_split: make_orders(32, seed=1)}

    trainer = SFTTrainer(
        model=model.model_name_or_path,
        args=config,
        train_dataset=splits[data.dataset_train_split],
        eval_dataset=None if config.eval_strategy == "no" else splits[data.dataset_test_split],
        peft_config=get_peft_config(model),
    )
    trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()

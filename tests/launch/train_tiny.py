"""A plain TRL script that resumes by itself. Its first argument is the output folder."""

import json
import os
import random
import sys
import time
from pathlib import Path

import transformers
import trl
from datasets import Dataset

from tests.support import tiny

STEPS = 12
GLOBAL_BATCH = 4


class Dawdle(transformers.TrainerCallback):
    """From step 2, it leaves time for a signal."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step >= 2:
            Path(args.output_dir, "under-way").touch()
            time.sleep(3)


def train(output, dawdle=False, **options):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(tiny.WORDS, k=rng.randint(5, 40))) for _ in range(STEPS * GLOBAL_BATCH)]
    config = trl.SFTConfig(
        output,
        per_device_train_batch_size=GLOBAL_BATCH // int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=STEPS,
        learning_rate=1e-2,
        logging_steps=1,
        bf16=False,
        enable_jit_checkpoint=True,
        report_to="none",
        **options,
    )
    last = transformers.trainer_utils.get_last_checkpoint(output)
    trainer = trl.SFTTrainer(
        tiny.make_model(),
        config,
        train_dataset=Dataset.from_dict({"text": texts}),
        processing_class=tiny.make_tokenizer(),
        callbacks=[Dawdle()] if dawdle and not last else [],
    )
    trainer.train(resume_from_checkpoint=last)
    return last, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    resumed, losses = train(sys.argv[1], dawdle="--dawdle" in sys.argv)
    report = {"resumed": resumed, "losses": losses, "words": sys.argv[2:], "token": len(os.environ["HF_TOKEN"])}
    report |= {"network": os.readlink("/proc/self/ns/net"), "cache": os.environ["NEURON_HF_CACHE_DIR"]}
    Path(sys.argv[1], f"rank-{os.environ['RANK']}.json").write_text(json.dumps(report))

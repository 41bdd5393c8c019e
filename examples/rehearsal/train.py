"""A script with three habits that are free on a GPU and costly on Trainium. A rehearsal names them."""

import random

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

WORDS = ["please", "send", "more", "green", "tea", "and", "tape", "by", "next", "week", "thanks"]


class CuriousTrainer(SFTTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        scales = model.model.norm.weight.detach()
        self.largest_scale = scales.max().item()
        self.typical_scale = scales.median()
        self.first_scales = scales[: self.state.global_step + 2].square()
        return loss


rng = random.Random(0)
texts = [" ".join(rng.choices(WORDS, k=min(250, int(rng.lognormvariate(4.5, 0.4))))) for _ in range(2000)]
config = SFTConfig("outputs/orders", run_name="orders", max_steps=5000, per_device_train_batch_size=2)
CuriousTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", config, train_dataset=Dataset.from_dict({"text": texts})).train()

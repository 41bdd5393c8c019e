"""Tiny random Qwen-VL models, a processor, and datasets whose images all differ in size."""

import random

import numpy as np
import peft
import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.matrix import cell as script
from tests.support import tiny

PATCH = 4
# They follow the text tokens, so that a made-up completion holds none of them.
MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START, END, IMAGE, VIDEO = range(tiny.VOCABULARY, tiny.VOCABULARY + len(MARKERS))
CHAT_TEMPLATE = (
    "{% for message in messages %} <{{ message.role }}>"
    "{% if message.content is string %} {{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %} <|vision_start|><|image_pad|><|vision_end|>{% else %} {{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{% if message.role == 'assistant' %} <eos>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %} <assistant>{% endif %}"
)
_SIZES = {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 16}
_TOWERS = {
    "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
    "qwen2_5_vl": _SIZES | {"window_size": 16, "depth": 3, "fullatt_block_indexes": [1]},
    "qwen3_vl": _SIZES | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}


def make_model(family="qwen2_vl"):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": VIDEO + 1, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope, "initializer_range": 0.2}
    text |= {"pad_token_id": tiny.PAD, "eos_token_id": tiny.EOS, "bos_token_id": None}
    text |= {"head_dim": 8} if family == "qwen3_vl" else {}
    vision = {"depth": 2, "num_heads": 2, "patch_size": PATCH, "initializer_range": 0.2} | _TOWERS[family]
    markers = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": IMAGE}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, video_token_id=VIDEO, **markers
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config)


def make_processor():
    words = tiny.make_tokenizer().get_vocab() | {marker: START + index for index, marker in enumerate(MARKERS)}
    core = Tokenizer(models.WordLevel(words, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>", "extra_special_tokens": MARKERS}
    sizes = {"patch_size": PATCH, "size": {"shortest_edge": 64, "longest_edge": 128 * 128}}
    return transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=transformers.Qwen2VLVideoProcessor(**sizes),
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special),
        chat_template=CHAT_TEMPLATE,
    )


def make_rows(trainer, count, seed):
    from PIL import Image

    rng, noise = random.Random(seed), np.random.default_rng(seed)

    def image():
        height, width = (2 * PATCH * rng.randint(1, 8) for _ in range(2))
        return Image.fromarray(noise.integers(256, size=(height, width, 3), dtype=np.uint8))

    def text(role):
        return [{"role": role, "content": " ".join(rng.choices(tiny.WORDS, k=rng.randint(2, 30)))}]

    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[trainer]
    return Dataset.from_list(
        [
            {"images": [image() for _ in range(rng.randint(1, 2))], "prompt": text("user")}
            | {name: text("assistant") for name in answers}
            for _ in range(count)
        ]
    )


def build(cell):
    make_model().save_pretrained("model")
    config = script.training_arguments(cell) | {"model_init_kwargs": {"dtype": cell.weights}}
    arguments = {
        "model": "model",
        "processing_class": make_processor(),
        "train_dataset": make_rows(cell.trainer, 14, seed=0),
        "eval_dataset": make_rows(cell.trainer, 6, seed=1),
        "peft_config": None if cell.lora is None else peft.LoraConfig(**cell.lora),
    }
    if cell.trainer == "GRPO":
        config |= {"max_completion_length": 6, "num_generations": 2}
        arguments["reward_funcs"] = [script.count_short_words]
        arguments["processing_class"].tokenizer.padding_side = "left"  # as GRPO requires
    else:
        config["max_length"] = None
    arguments["args"] = getattr(trl, f"{cell.trainer}Config")(**config | cell.config)
    transformers.set_seed(0)
    return getattr(trl, f"{cell.trainer}Trainer")(**arguments)

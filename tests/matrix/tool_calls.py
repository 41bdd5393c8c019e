"""GRPO with a tool, on a byte-level tokenizer with Qwen2.5's chat template."""

import random

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from trl import chat_template_utils

VOCABULARY = 264


def double(a: int) -> int:
    """Doubles.

    Args:
        a: Any.
    """
    return 2 * a


def with_a_tool(arguments):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(["<pad>", "<|im_end|>", *alphabet])}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|im_start|>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    tokenizer.chat_template = chat_template_utils.qwen2_5_chat_template
    arguments |= {"processing_class": tokenizer, "tools": [double]}
    rows = arguments["train_dataset"].map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"][:9]}]})
    arguments |= {"train_dataset": rows, "eval_dataset": None}


def call_or_answer(rng: random.Random, tokenizer, prompt):
    if "</tool_response>" in tokenizer.decode(prompt[-40:]) or rng.random() < 0.3:
        return tokenizer.encode(f"It is {rng.randrange(1000)}.")
    return tokenizer.encode(
        f'<tool_call>\n{{"name": "double", "arguments": {{"a": {rng.randrange(99)}}}}}\n</tool_call>'
    )

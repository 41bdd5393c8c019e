"""A model folder without weights, a tokenizer of a few words, and the longest data that a job's settings allow."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

from neuron_hf.errors import UsageError

UNLIMITED_LENGTH = 2048  # of a row or a completion, where the job sets no limit
PROMPT_TOKENS = 512  # where the data is not read; no trainer limits a prompt
SHORTEST_PACKED = 64
_PACKED_SAMPLES = 128
_FLAT_PATCHES = ("in_channels", "temporal_patch_size", "patch_size", "spatial_merge_size")
_IMAGE_GRID_HEIGHT = 2  # in tokens; the tower sees a list of patches, so any outline will do
# A shapes-only device answers every question with id 0, so that one must not end a completion.
_WORDS = ("a", "b", "<pad>", "<eos>")
_TRAINABLE = ("bitsandbytes", "mxfp4", "fp8")

Row = dict[str, list[int]]


class Data(NamedTuple):
    rows: Dataset
    assumption: str
    collator: Callable[[list[Row]], dict[str, torch.Tensor]] | None = None


def read_config(
    name: str, dimensions: dict[str, object] | None = None, revision: str | None = None
) -> transformers.PreTrainedConfig:
    try:
        if dimensions is not None:
            return transformers.AutoConfig.for_model(**dimensions)
        return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # Transformers and the hub have many kinds
        cause = " ".join(str(error).split())[:300]
        raise UsageError(
            f"cannot read the config of {name!r}. Name a recipe, a model on the Hub, or a folder that holds a "
            f"config.json. {cause}"
        ) from error


def write_model(config: transformers.PreTrainedConfig, folder: Path) -> str:
    """Transformers finds every weight missing, and makes room for it where it would have loaded it."""
    if quantization := vars(config).get("quantization_config"):
        method = quantization.get("quant_method")
        if method not in _TRAINABLE:
            raise UsageError(f"this model is quantized by {method}, which Trainium cannot train. Use its original")
    if not config.architectures:
        heads = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        found = [head[type(config)].__name__ for head in heads if type(config) in head]
        if not found:
            raise UsageError(f"`{config.model_type}` is not a language model that TRL can train")
        config.architectures = found[:1]
    config.save_pretrained(folder)
    safetensors.torch.save_file({}, folder / "model.safetensors", {"format": "pt"})
    tokenizer().save_pretrained(folder)
    return str(folder)


def tokenizer() -> transformers.PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_WORDS)}, _WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def longest_data(
    trainer: str, args: transformers.TrainingArguments, config: transformers.PreTrainedConfig, prompt_tokens: int
) -> Data:
    if hasattr(args, "max_completion_length"):
        text = (
            f"prompts of {prompt_tokens} tokens (`sizing.prompt_tokens`), completions of {args.max_completion_length}"
        )
        return Data(Dataset.from_list([{"prompt": "a " * prompt_tokens}]), text)
    length = args.max_length or UNLIMITED_LENGTH
    said = f"{length} tokens" + ("" if args.max_length else " (set `max_length` to size another length)")
    if trainer == "kto":
        rows = [{"prompt": "a ", "completion": "b " * (length - 2), "label": is_good} for is_good in (True, False)]
        return Data(Dataset.from_list(rows * args.per_device_train_batch_size), f"every row has {said}")
    if trainer in ("dpo", "reward"):
        pair = {"prompt": "a ", "chosen": "a " * (length - 2), "rejected": "b " * (length - 2)}
        return Data(Dataset.from_list([pair]), f"both answers of every pair fill {said}")
    if all(hasattr(getattr(config, "vision_config", None), name) for name in _FLAT_PATCHES):
        return _with_an_image(config, length, said)
    if args.packing and args.packing_strategy != "wrapped":
        draw, shortest = random.Random(0), min(SHORTEST_PACKED, length)
        lengths = [length, *(int(shortest * (length / shortest) ** draw.random()) for _ in range(_PACKED_SAMPLES))]
        text = f"packed rows of {said}, from samples of {shortest} tokens or more"
        return Data(Dataset.from_list([{"input_ids": [0] * each} for each in lengths]), text)
    return Data(Dataset.from_list([{"input_ids": [0] * length}]), f"every row has {said}, all labelled")


def _with_an_image(config: transformers.PreTrainedConfig, length: int, said: str) -> Data:
    tokens = max(1, length // 2 // _IMAGE_GRID_HEIGHT) * _IMAGE_GRID_HEIGHT
    rows = Dataset.from_list([{"input_ids": [config.image_token_id] * tokens + [0] * (length - tokens)}])
    return Data(rows, f"every row has {said}, of which one image takes {tokens}", partial(_collate_images, config))


def _collate_images(config: transformers.PreTrainedConfig, rows: list[Row]) -> dict[str, torch.Tensor]:
    """What Qwen2-VL's processor gives, which would need that model's files."""
    vision, ids = config.vision_config, torch.tensor([row["input_ids"] for row in rows])
    is_image, side = ids == config.image_token_id, vision.spatial_merge_size
    grid = torch.tensor([[1, side * _IMAGE_GRID_HEIGHT, side * int(is_image[0].sum()) // _IMAGE_GRID_HEIGHT]])
    values = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": ids.clone(),
        "mm_token_type_ids": is_image.long(),
        "image_grid_thw": grid.repeat(len(ids), 1),
        "pixel_values": torch.zeros(len(ids) * int(grid.prod()), values),
    }

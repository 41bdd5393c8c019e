"""Tiny checkpoints in each quantized format, with what loads them."""

import json
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import tiny

FP8_BLOCK = (8, 16)
NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def four_bits(**options):
    import bitsandbytes

    bitsandbytes.nn.modules.has_avx512bf16 = lambda: False  # on such a CPU, evaluation would be in bf16
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **options)


def rewrite(folder, kind):
    """Turns a saved model into an "mxfp4" or "fp8" checkpoint."""
    weights, generator = safetensors.torch.load_file(f"{folder}/model.safetensors"), torch.Generator().manual_seed(0)
    for name, weight in list(weights.items()):
        if kind == "mxfp4" and re.search(r"experts\.(gate_up|down)_proj$", name):
            experts, inputs, outputs = weights.pop(name).shape
            shape = experts, outputs, inputs // 32
            weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
        elif kind == "fp8" and name.endswith("_proj.weight"):
            blocks = weight.unflatten(1, (-1, FP8_BLOCK[1])).unflatten(0, (-1, FP8_BLOCK[0]))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            weights[name] = (blocks / scales).view_as(weight).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    safetensors.torch.save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    settings = {"quant_method": kind} | ({"weight_block_size": FP8_BLOCK} if kind == "fp8" else {})
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def saved(folder, family, kind=None, **options):
    tiny.make_model(family, layers=1, **options).save_pretrained(folder)
    if kind:
        rewrite(folder, kind)
    return folder

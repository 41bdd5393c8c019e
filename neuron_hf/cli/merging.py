"""Makes a plain Transformers model of a run's output, on the CPU."""

import os
import shutil
from pathlib import Path
from typing import Any

import peft
import safetensors
import transformers

from neuron_hf import files
from neuron_hf.errors import UsageError

_EXPANDABLE = ("mxfp4", "fp8")
_FAULTS = (OSError, ValueError, TypeError, KeyError, RuntimeError, safetensors.SafetensorError)


def export(folder: Path, output: Path, is_adapter: bool, base: str | None, dtype: str | None) -> str:
    """`output` appears whole or not at all. The result says what was written."""
    output = output.resolve()
    partial = output.with_name(f".{output.name}.{os.urandom(4).hex()}")
    try:
        partial.mkdir(parents=True)
        processor = _processor(str(folder))
        if is_adapter:
            model, base = _merged(folder, base, dtype, processor)
            processor = processor or _processor(base)
        else:
            model = _load(str(folder), dtype)
        model.save_pretrained(partial)
        if processor:
            processor.save_pretrained(partial)
        partial.replace(output)
    except UsageError:
        raise
    except _FAULTS as error:
        raise UsageError(f"cannot export {folder}: {' '.join(str(error).split())[:400]}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    weights = f"{model.num_parameters():,} weights in {str(model.dtype).removeprefix('torch.')}"
    said = f"Merged {folder} into {base}. " * is_adapter + f"Wrote {weights} to {output}"
    return said + (", with the tokenizer." if processor else ". No tokenizer was found to go with them.")


def _merged(folder: Path, base: str | None, dtype: str | None, processor: Any) -> tuple[Any, str]:
    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise UsageError(f"{folder} holds learned prompts, which are no weights to merge. Load it with PEFT.")
    revision = None if base else config.revision
    if not (base := base or config.base_model_name_or_path):
        raise UsageError(f"{folder} does not say which model it adapts. Name it with --base.")
    try:
        model = _load(base, dtype, revision, scores=config.task_type == "SEQ_CLS")
    except OSError as error:
        raise UsageError(f"cannot load the base model {base!r}. Name it with --base. {error}") from error
    tokenizer = getattr(processor, "tokenizer", processor)
    if tokenizer and len(tokenizer) > model.get_input_embeddings().num_embeddings:  # the run added tokens
        model.resize_token_embeddings(_saved_rows(folder) or len(tokenizer), mean_resizing=False)
    if tokenizer and model.config.get_text_config().pad_token_id is None:  # a reward model finds a row's end by it
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    adapted = peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu")
    return adapted.merge_and_unload(safe_merge=True), base


def _saved_rows(folder: Path) -> int | None:
    """Of the embedding that PEFT saves with an adapter once it has been resized. It may be padded."""
    with safetensors.safe_open(folder / "adapter_model.safetensors", "pt") as file:
        names = [name for name in file.keys() if "embed_tokens" in name and name.endswith(".weight")]  # noqa: SIM118
        return max((file.get_slice(name).get_shape()[0] for name in names), default=None)


def _load(name: str, dtype: str | None, revision: str | None = None, scores: bool = False) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, revision=revision)
    if quantization := getattr(config, "quantization_config", None):
        if (method := quantization.get("quant_method")) not in _EXPANDABLE:
            raise UsageError(f"{name} is quantized by {method}. Name the unquantized model with --base.")
        quantization["dequantize"] = True
    kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    if scores and not kind.__name__.endswith("ForSequenceClassification"):
        kind, config.num_labels = transformers.AutoModelForSequenceClassification, 1
    return kind.from_pretrained(name, config=config, revision=revision, dtype=dtype or "auto")


def _processor(name: str) -> Any:
    return None if files.lacks_a_tokenizer(name) else transformers.AutoProcessor.from_pretrained(name)

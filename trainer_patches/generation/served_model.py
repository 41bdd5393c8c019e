"""A trainer's model as a vLLM server holds it: each sync, and the check that follows."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn

from neuron_hf.model import wrappers
from neuron_hf.trainer_patches import registry
from neuron_hf.vllm import export, probe
from neuron_hf.vllm.link import Link
from neuron_hf.vllm.policy import Policy
from neuron_hf.vllm.server_settings import Sampling
from neuron_hf.vllm.sync import WeightSync

if TYPE_CHECKING:
    from accelerate import Accelerator
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


class ServedModel:
    """Every rank calls each method."""

    def __init__(
        self,
        model: nn.Module,
        accelerator: "Accelerator",
        processor: "PreTrainedTokenizerBase | ProcessorMixin",
        make_link: Callable[..., Link] = Link,
    ) -> None:
        model, core = wrappers.uncompiled(model), wrappers.core(model)
        tokenizer = getattr(processor, "tokenizer", processor)
        self._accelerator = accelerator
        self._adapted = None if model is core else model
        self._vocabulary = core.config.get_text_config().vocab_size
        self._row = probe.make_row(self._vocabulary, {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder})
        self._policy = Policy(model, self._row, accelerator.autocast)
        self.weights = WeightSync(accelerator.is_main_process, make_link)

    def connect(self, url: str, timeout: float, output_dir: str, sampling: Sampling) -> None:
        sampling = sampling._replace(vocabulary=self._vocabulary)
        self.weights.connect(url, timeout, output_dir, self._row, sampling, self._adapted)

    def sync(self, model: nn.Module, merged: Callable[[], export.Named], merged_are_whole: bool) -> None:
        core = wrappers.core(model)
        reading = self.weights.push(wrappers.uncompiled(model), core, merged, merged_are_whole)
        in_fp32 = core.dtype == torch.float32 and self._accelerator.mixed_precision == "no"
        self.weights.confirm(reading, self._log_probs(reading.tokens), in_fp32)

    def warm_up(self) -> None:
        self._log_probs([0] * len(probe.POSITIONS))

    def _log_probs(self, tokens: list[int]) -> list[float]:
        return self._policy.log_probs(tokens, on_fixed_shapes=registry.usable("fixed_path"))

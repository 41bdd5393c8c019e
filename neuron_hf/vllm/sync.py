"""Sends a model's weights to the server from any number of ranks, and checks that the server runs them."""

import atexit
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from neuron_hf import log, settings
from neuron_hf.distributed import host_group
from neuron_hf.distributed.checkpoints import sharded
from neuron_hf.model import shards
from neuron_hf.vllm import export, probe, store
from neuron_hf.vllm.connection import Connection, ServerError
from neuron_hf.vllm.link import Link
from neuron_hf.vllm.server_settings import EXTENSION, Sampling

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

T = TypeVar("T")


class WeightSync:
    """Every rank calls each method. Only the main one has a `link`."""

    def __init__(self, is_main: bool, make_link: Callable[..., Link] = Link) -> None:
        self._is_main = is_main
        self._make_link = make_link
        self.sends_adapter = False

    def connect(
        self, url: str, timeout: float, output_dir: str, row: list[int], sampling: Sampling, adapted: "PeftModel | None"
    ) -> None:
        def connect() -> bool:
            versions = store.Store(store.folder_for(output_dir, settings.text("NEURON_HF_VLLM_FOLDER")))
            atexit.register(versions.close)
            self.link = self._make_link(Connection(url, timeout), versions, row, sampling)
            sends_adapter = adapted is not None and self._try_adapter_route(adapted)
            self.link.connection.retrying(self.link.check_route)
            what = "the adapter" if sends_adapter else "the full weights"
            log.announce(f"vLLM gets {what} through {versions.folder}")
            return sends_adapter

        self.sends_adapter = self._on_main(connect)

    def push(
        self,
        model: "PreTrainedModel | PeftModel",
        core: "PreTrainedModel",
        merged: Callable[[], export.Named],
        merged_are_whole: bool,
    ) -> probe.Reading:
        """`merged` gives the weights with any adapter merged in, whole or as shards. Follow this with `confirm`."""
        if self.sends_adapter:
            tensors = export.adapter_factors(model)
        else:
            tensors = itertools.chain(merged(), export.persistent_buffers(core))
        if (self.sends_adapter or not merged_are_whole) and host_group.is_distributed() and shards.is_sharded(model):
            tensors = sharded.on_host(dict(tensors), self._is_main).items()
        if self._is_main:
            on_host = export.to_host(tensors, None if self.sends_adapter else self.link.settings.dtype)
        else:
            for _ in tensors:  # under FSDP, the main rank's gathers need the others
                pass

        def push() -> probe.Reading:
            if self.sends_adapter:
                return self.link.push(*export.as_adapter(model, on_host))
            return self.link.push(export.as_checkpoint(core, on_host), None)

        reading = self._on_main(push)
        if max(reading.tokens) >= (vocabulary := core.config.get_text_config().vocab_size):
            raise ServerError(
                f"The vLLM server serves another model: it generated the token {max(reading.tokens)}, and the "
                f"trainer's vocabulary has {vocabulary}."
            )
        return reading

    def confirm(self, reading: probe.Reading, trained: list[float], in_fp32: bool) -> None:
        self._on_main(lambda: self.link.confirm(reading, trained, in_fp32))

    def _try_adapter_route(self, model: "PeftModel") -> bool:
        server = self.link.settings
        obstacle = export.adapter_obstacle(model) or server.adapter_obstacle(
            export.adapter_rank(model), self.link.adapter_slots
        )
        if obstacle is None:
            self.link.use_adapters(export.adapter_rank(model))
        elif getattr(model, "is_distributed_loading_by_transformers", False):
            raise ServerError(f"The adapter of a sharded model must go to the vLLM server as it is, but {obstacle}.")
        elif server.has_extension:
            log.announce(f"the adapter is merged into the weights for vLLM, which is slower: {obstacle}")
        else:
            raise ServerError(
                f"The adapter cannot go to the vLLM server as it is: {obstacle}. Change that, or start the server "
                f"with --worker-extension-cls {EXTENSION} to have it merged into the weights."
            )
        return obstacle is None

    def _on_main(self, function: Callable[[], T]) -> T:
        """Every rank gets the result, or the error, so that none is left waiting."""
        if not host_group.is_distributed():
            return function()
        if not self._is_main:
            result, failure = host_group.gather_objects(None)[0]
            if failure:
                raise ServerError(f"On the main rank: {failure}")
            return result
        try:
            result = function()
        except Exception as error:
            host_group.gather_objects((None, str(error) or repr(error)))
            raise
        host_group.gather_objects((result, None))
        return result

"""What a server's own description of itself means for a training run."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from neuron_hf.vllm.connection import Connection, Refused, ServerError

EXTENSION = "neuron_hf.vllm.worker.WorkerExtension"
DEVICE_TOP_K = 256  # what vllm-neuron's sampler keeps, unless its `max_top_k` says otherwise
_HOST_ONLY = ("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")


class Sampling(NamedTuple):
    """What the trainer asks for."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = None
    vocabulary: float = math.inf
    uses_log_probs: bool = False  # GRPO's importance-sampling correction, or its off-policy mask

    @property
    def candidates(self) -> float:
        """How many of the likeliest tokens can be drawn. Top-p sets no limit: a flat distribution keeps most."""
        return 1 if self.temperature == 0 else min(self.top_k if self.top_k > 0 else math.inf, self.vocabulary)

    def changed(self, *options: str) -> list[str]:
        return [name for name in options if getattr(self, name) not in (self._field_defaults[name], {})]


class ServerSettings:
    def __init__(self, info: dict[str, Any]) -> None:
        self.config = info["vllm_config"]
        self._variables = info.get("vllm_env", {})
        self._model = self._section("model_config")
        self._parallel = self._section("parallel_config")

    @classmethod
    def read(cls, connection: Connection) -> "ServerSettings":
        try:
            return cls(connection.ask("/server_info?config_format=json"))
        except Refused as refusal:
            if refusal.status != 404:
                raise
            raise ServerError(
                f"The vLLM server at {connection.base_url} has no /server_info. Start it with VLLM_SERVER_DEV_MODE=1."
            ) from refusal

    @property
    def dtype(self) -> torch.dtype | None:
        dtype = getattr(torch, str(self._model.get("dtype")).removeprefix("torch."), None)
        return dtype if isinstance(dtype, torch.dtype) else None

    @property
    def has_extension(self) -> bool:
        return self._parallel.get("worker_extension_cls") == EXTENSION

    @property
    def is_exact(self) -> bool:
        """Whether it computes in fp32 throughout."""
        return self.dtype == torch.float32 and not any(self._roundings())

    def adapter_obstacle(self, rank: int, slots: int = 1) -> str | None:
        """Why it cannot hold this many adapters of this rank."""
        lora = self._section("lora_config")
        if not lora:
            return "the server runs without --enable-lora"
        if not self._variables.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            return "the server runs without VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        if rank > lora["max_lora_rank"]:
            return f"the rank of {rank} is above the server's --max-lora-rank of {lora['max_lora_rank']}"
        if slots > lora.get("max_loras", 1):
            return f"`max_staleness` keeps {slots} versions in use, so the server needs --max-loras {slots}"
        if lora.get("target_modules"):
            return "the server's --lora-target-modules may leave some of the adapter out"
        return None

    def refuse_if_unverifiable(self) -> None:
        if (replicas := self._parallel.get("data_parallel_size", 1)) > 1:
            raise ServerError(
                f"The vLLM server has {replicas} data-parallel replicas, and reports the weights of the first only. "
                "Start it with --data-parallel-size 1, and spread it with --tensor-parallel-size."
            )
        if (mode := self._model.get("logprobs_mode", "")).endswith("logits"):
            raise ServerError(
                f"The vLLM server returns logits in place of log-probs (--logprobs-mode {mode}). "
                "Start it with --logprobs-mode processed_logprobs."
            )

    def refuse_if_biased(self, asked: Sampling) -> None:
        """A server's defaults can change the samples, or their log-probs, from what the trainer asks for."""
        faults = list(self._device_sampling(asked))
        is_reshaped = asked.top_k > 0 or asked.changed("temperature", "top_p", *_HOST_ONLY)
        if asked.uses_log_probs and is_reshaped and self._model.get("logprobs_mode") != "processed_logprobs":
            faults.append(
                "Its log-probs leave out the temperature and the filters, so the importance ratios would be wrong. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        if faults:
            raise ServerError(" ".join(["The vLLM server would bias training.", *faults]))

    def biases(self, asked: Sampling) -> Iterator[str]:
        """Each option that it was started with on purpose, and that makes its samples differ from the policy's."""
        for rounding in self._roundings():
            yield f"it samples from a rounded copy of the policy ({rounding}). Start it without that option."
        if self._model.get("logits_processors"):
            yield "its --logits-processors change the distribution. Start it without them."
        overrides = self._model.get("override_generation_config") or {}
        limit = overrides.get("max_new_tokens")
        if limit and limit < (asked.max_tokens or float("inf")):
            yield f"it cuts completions at {limit} tokens. Take max_new_tokens out of --override-generation-config."
        for penalty in ("presence_penalty", "frequency_penalty"):
            if overrides.get(penalty):
                yield f"it applies a {penalty} of its own. Take that out of --override-generation-config."

    def _device_sampling(self, asked: Sampling) -> Iterator[str]:
        neuron = self._section("additional_config").get("neuron_config")
        if neuron is None and "neuron" not in str(self._parallel.get("worker_cls")).lower():
            return
        sampler = (neuron or {}).get("on_device_sampling_config", {})
        if sampler is None:
            return
        cure = (
            "Have it sample on its host, with "
            """--additional-config '{"neuron_config": {"on_device_sampling_config": null}}'"""
        )
        kept = 1 if sampler.get("all_greedy") else sampler.get("max_top_k", DEVICE_TOP_K)
        if asked.candidates > kept:
            yield (
                f"Its on-device sampler draws from the likeliest {kept} tokens only. {cure}, "
                f"or accept that cut with top_k={kept} in the trainer's config."
            )
        if ignored := asked.changed(*_HOST_ONLY):
            yield f"Its on-device sampler has no {' or '.join(ignored)}. {cure}."

    def _roundings(self) -> Iterator[str]:
        if method := self._model.get("quantization"):
            yield f"--quantization {method}"
        cache = self._section("cache_config").get("cache_dtype", "auto")
        if cache not in ("auto", "bfloat16", "float16"):
            yield f"--kv-cache-dtype {cache}"

    def _section(self, name: str) -> dict[str, Any]:
        section = self.config.get(name)
        return section if isinstance(section, dict) else {}

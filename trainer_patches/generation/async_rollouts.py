"""Ties TRL's rollout process to our weight sync. The `async_grpo` adapter installs it."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast
from urllib.parse import quote

from neuron_hf.backend import DEVICE
from neuron_hf.patching import overridden
from neuron_hf.trainer_patches.generation.served_model import ServedModel
from neuron_hf.vllm import address
from neuron_hf.vllm.connection import Connection
from neuron_hf.vllm.live_link import LiveLink
from neuron_hf.vllm.server_settings import Sampling

if TYPE_CHECKING:
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer


def prepare(args: "AsyncGRPOConfig") -> None:
    """Before the trainer is built, which shows its arguments to the experiment trackers."""
    args.vllm_server_base_url = address.without_login(args.vllm_server_base_url)
    if args.parallelism_config is not None and args.parallelism_config.tp_enabled:
        raise ValueError(f"AsyncGRPOTrainer has no tensor parallelism on {DEVICE}. Shard the model with `fsdp=True`.")


class Rollouts:
    """Every rank has one. Only the main one has a rollout process, and a link to the server."""

    def __init__(self, trainer: "AsyncGRPOTrainer") -> None:
        args, worker = trainer.args, trainer.rollout_worker
        self._trainer = trainer
        make_link = partial(LiveLink, staleness=args.max_staleness)
        self._served = ServedModel(trainer.model, trainer.accelerator, trainer.processing_class, make_link)
        sampling = Sampling(args.temperature, args.top_k, args.top_p, args.min_p or 0.0, uses_log_probs=True)
        sampling = sampling._replace(max_tokens=args.max_completion_length)
        self._served.connect(args.vllm_server_base_url, args.vllm_server_timeout, args.output_dir, sampling)
        if worker is None:
            return
        self._link = cast(LiveLink, self._served.weights.link)
        trainer.vllm_client = _Client(self._link.connection)
        if self._served.weights.sends_adapter:
            worker._loop_kwargs["lora_name"] = self._link.store.run  # to which it adds "-v" and the model's version
        worker.start = partial(self._start, worker.start)
        worker.check_health = partial(self._check_health, worker.check_health)

    def sync(self, start: float) -> tuple[float, float, float]:
        """TRL's marks: the ends of the pause, the barrier and the transfer. Our pause is a part of the transfer."""
        trainer, worker = self._trainer, self._trainer.rollout_worker
        if worker is not None:
            self._link.next_label = f"v{trainer.model_version + 1}"
        self._served.sync(trainer.model, trainer._streaming_iter, merged_are_whole=True)
        if worker is not None:  # only now, so that no sample claims weights that are newer than its own
            trainer.model_version += 1
            worker.update_model_version(trainer.model_version)
        return start, start, time.time()

    def _start(self, original: Callable[[], None]) -> None:
        """The process gets a copy of the arguments, and that alone has the login."""
        url = self._link.connection.base_url
        if login := address.login_for(url):
            url = url.replace("//", f"//{':'.join(quote(part, safe='') for part in login)}@", 1)
        with overridden(self._trainer.args, vllm_server_base_url=url):
            original()

    def _check_health(self, original: Callable[[float], None], stale_after: float) -> None:
        """While the trainer waits for samples. The process itself retries a dead server for many minutes."""
        self._link.check()
        original(stale_after)


class _Client:
    """What the trainer still asks of TRL's client, with our login, retries and errors."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def wait_for_server_ready(self) -> None:
        self._connection.wait_until_healthy()

    def get_max_model_len(self) -> int:
        return self._connection.retrying(partial(self._connection.ask, "/v1/models"))["data"][0]["max_model_len"]

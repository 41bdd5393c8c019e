"""TRL's vLLM backend and client, with our transport and weight sync. The `vllm_server` adapter installs them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration

from neuron_hf.trainer_patches.generation.served_model import ServedModel
from neuron_hf.trainer_patches.trainer.fixed.host_accelerator import AmongDataRanks
from neuron_hf.vllm import address
from neuron_hf.vllm.connection import answer
from neuron_hf.vllm.link import Link
from neuron_hf.vllm.server_settings import Sampling

if TYPE_CHECKING:
    from transformers import Trainer

SECONDS_A_TOKEN = 0.05  # allowed for generating, beyond the timeout
UNLIMITED_TOKENS = 8192  # stands for `max_tokens=None` in that allowance

T = TypeVar("T")


class ServedClient(VLLMClient):
    """TRL builds the requests and reads the answers. Its constructor is left out: it needs vLLM."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.session = link.connection
        self.base_url = link.connection.base_url
        self.communicator = None

    @property
    def model(self) -> str:
        return self._link.model_name

    def check_server(self, *args: object, **kwargs: object) -> None:
        self.session.wait_until_healthy()

    def get_server_info(self) -> dict[str, Any]:
        config = self._link.settings.config
        return config | {"model_config": {"return_sampling_mask": False} | config["model_config"]}

    def reset_prefix_cache(self) -> None:
        self.session.retrying(partial(self.session.ask, "/reset_prefix_cache", {}))

    def generate(self, *args: object, **kwargs: object) -> object:
        return self._run(super().generate, *args, **kwargs)

    def chat(self, *args: object, **kwargs: object) -> object:
        return self._run(super().chat, *args, **kwargs)

    def image_features(self, *args: object, **kwargs: object) -> object:
        return self._run(super().image_features, *args, **kwargs)

    def get_sequence_logprobs(self, *args: object, **kwargs: object) -> object:
        return self._run(super().get_sequence_logprobs, *args, **kwargs)

    def _run(self, method: Callable[..., T], *args: object, **kwargs: object) -> T:
        given = inspect.signature(method).bind(*args, **kwargs).arguments
        rows = len(next(iter(given.values()))) * given.get("n", 1)
        seconds = rows * (given.get("max_tokens", 1) or UNLIMITED_TOKENS) * SECONDS_A_TOKEN

        def operation() -> T:
            with self.session.allowing(seconds):
                return method(*args, **kwargs)

        return self._link.run(operation)

    def _get(self, url: str, **kwargs: Any) -> Any:
        return answer(url, self.session.get(url, **kwargs))

    def _post(self, url: str, **kwargs: Any) -> Any:
        return answer(url, self.session.post(url, **kwargs))


class ServedGeneration(VLLMGeneration):
    """Every rank calls each method. Only the main one has a client."""

    server_base_url: str | None
    server_host: str

    def __init__(self, trainer: "Trainer", *args: object, **kwargs: object) -> None:
        self._trainer = trainer
        super().__init__(*args, **kwargs)
        self.accelerator: Any = AmongDataRanks(self.accelerator)

    def _init_vllm(self) -> None:
        self._served = ServedModel(self.model, self.accelerator, self.processing_class)
        self._served.connect(self._take_url(), self.server_timeout, self._trainer.args.output_dir, self._sampling())
        if self.accelerator.is_main_process:
            self.vllm_client = ServedClient(self._served.weights.link)

    def sync_weights(self) -> None:
        self._served.sync(self.model, self._iter_named_params, merged_are_whole=self._trainer.is_fsdp_enabled)

    def warm_up(self) -> None:
        self._served.warm_up()

    def _take_url(self) -> str:
        """Takes any password out of the arguments, which go to the experiment trackers and into each checkpoint."""
        url = address.without_login(self.server_base_url or f"http://{self.server_host}:{self.server_port}")
        args = self._trainer.args
        if address.login_for(url):
            args.vllm_server_base_url = self.server_base_url = url
            args.vllm_server_host = self.server_host = self.server_host.rpartition("@")[2]
        return url

    def _sampling(self) -> Sampling:
        given = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
        given |= {"max_tokens": self.max_completion_length} | self.generation_kwargs
        args = self._trainer.args
        return Sampling(
            **{name: value for name, value in given.items() if name in Sampling._fields and value is not None},
            uses_log_probs=getattr(args, "vllm_importance_sampling_correction", False)
            or getattr(args, "off_policy_mask_threshold", None) is not None,
        )

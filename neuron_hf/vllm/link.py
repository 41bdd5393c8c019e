"""The main process's hold on a server: which version it should have, and getting it back there after a restart."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from neuron_hf import log
from neuron_hf.vllm import probe
from neuron_hf.vllm.connection import Connection, Interrupted, Refused, ServerError
from neuron_hf.vllm.routes import AdapterRoute, FullRoute
from neuron_hf.vllm.server_settings import EXTENSION, Sampling, ServerSettings
from neuron_hf.vllm.store import Store, Version

SECONDS_A_BYTE = 1 / 20e6  # allowed for loading, beyond the timeout: a slow network file system

T = TypeVar("T")


class Link:
    adapter_slots = 1  # the most versions that the server holds at once

    def __init__(self, connection: Connection, store: Store, row: list[int], sampling: Sampling) -> None:
        self.connection = connection
        self.store = store
        self._row = row
        self._sampling = sampling
        self._route: FullRoute | AdapterRoute = FullRoute(connection)
        self._adapter_rank: int | None = None
        self._version: Version | None = None
        self._expected: tuple[list[float], bool] | None = None  # the arguments of `confirm`
        self._is_restoring = False
        connection.wait_until_healthy()
        connection.retrying(self._greet)

    @property
    def model_name(self) -> str:
        """What a request calls the current weights."""
        return self._base if self._version is None else self._route.model_name(self._base, self._version)

    def use_adapters(self, rank: int) -> None:
        self._route, self._adapter_rank = AdapterRoute(self.connection), rank

    def check_route(self) -> None:
        """Whether the server, as it was started, can take our weights."""
        if self._adapter_rank is None:
            if not self.settings.has_extension:
                raise ServerError(
                    f"The vLLM server at {self.connection.base_url} cannot take full weights from this trainer. "
                    f"Start it with --worker-extension-cls {EXTENSION}"
                )
            FullRoute(self.connection).versions()
        elif obstacle := self.settings.adapter_obstacle(self._adapter_rank, self.adapter_slots):
            raise ServerError(f"The vLLM server can no longer load the adapter: {obstacle}.")
        elif self.settings.has_extension and FullRoute(self.connection).versions() != {None}:
            raise ServerError(
                "Another run has overwritten the vLLM server's weights, and an adapter needs the base model's. "
                "Restart the server."
            )

    def push(self, tensors: Mapping[str, torch.Tensor], adapter_config: dict[str, object] | None) -> probe.Reading:
        """Follow it with `confirm`."""
        version = self._version = self._publish(tensors, adapter_config)
        self._expected = None
        reading = self.connection.retrying(lambda: self._load(version))
        self._loaded(version)
        return reading

    def confirm(self, reading: probe.Reading, trained: list[float], in_fp32: bool) -> None:
        exact = in_fp32 and self.settings.is_exact
        probe.compare(reading.log_probs, trained, probe.FP32_TOLERANCE if exact else probe.TOLERANCE)
        self._expected = trained, in_fp32

    def run(self, operation: Callable[[], T]) -> T:
        """The result of `operation` on a server that held the current version from its start to its end."""
        return self.connection.retrying(lambda: self._attempt(operation))

    def _attempt(self, operation: Callable[[], T]) -> T:
        version = self._version
        if version is None:
            return operation()
        if self._expected is None:
            raise ServerError("The last sync with the vLLM server failed, so its weights are not to be trusted.")
        if self._is_restoring or not self._route.holds(version):
            log.announce(f"the vLLM server has lost {version.name}, as in a restart. Loading it again.")
            self._is_restoring = True
            # Should another token now be the likeliest, by rounding, its log-prob is still as close.
            self.confirm(self._load(version), *self._expected)
            self._is_restoring = False
        return self._while_holding(version, operation)

    def _load(self, version: Version) -> probe.Reading:
        self._greet()  # it may have come back with other settings
        self.check_route()
        with self.connection.allowing(version.size * SECONDS_A_BYTE):
            self._send(version)
        return self._while_holding(
            version, lambda: probe.read(self.connection, self.model_name, self._row, version.name)
        )

    def _publish(self, tensors: Mapping[str, torch.Tensor], adapter_config: dict[str, object] | None) -> Version:
        return self.store.publish(tensors, adapter_config)

    def _send(self, version: Version) -> None:
        self._route.load(version)

    def _loaded(self, version: Version) -> None:
        self.store.keep_only(version)  # which a restarted server will need

    def _while_holding(self, version: Version, operation: Callable[[], T]) -> T:
        """A restart loses the version for good, so one look at the end covers all of the operation."""
        try:
            result = operation()
        except Refused:
            if self._route.holds(version):
                raise
        else:
            if self._route.holds(version):
                return result
        raise Interrupted(f"it did not hold {version.name} to the end of a request")

    def _greet(self) -> None:
        self.settings = ServerSettings.read(self.connection)
        self.settings.refuse_if_unverifiable()
        self.settings.refuse_if_biased(self._sampling)
        self._base = self.connection.ask("/v1/models")["data"][0]["id"]
        for bias in self.settings.biases(self._sampling):
            log.warn_once(f"the vLLM server biases training: {bias}")

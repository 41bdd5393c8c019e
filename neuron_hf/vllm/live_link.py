"""A link to a server that goes on generating, for another process, while its weights change."""

import contextlib
from collections.abc import Mapping

import torch

from neuron_hf.vllm.connection import Connection, Interrupted, ServerError
from neuron_hf.vllm.link import Link
from neuron_hf.vllm.routes import AdapterRoute
from neuron_hf.vllm.server_settings import Sampling
from neuron_hf.vllm.store import Store, Version


class LiveLink(Link):
    """It never sees the samples, so it cannot throw away those that overlapped a restart. A restart ends the run."""

    def __init__(
        self, connection: Connection, store: Store, row: list[int], sampling: Sampling, staleness: int
    ) -> None:
        """A request may name a version that is `staleness` syncs old."""
        self.adapter_slots = staleness + 2  # the next one is loaded before any request names it
        self.next_label = ""
        self._held: list[Version] = []  # those that the server has taken and still holds, oldest first
        super().__init__(connection, store, row, sampling)

    def check(self) -> None:
        """Raises if the server stays down, or has lost the current version."""
        self.connection.retrying(self._refuse_if_lost)

    def _refuse_if_lost(self, *incoming: Version) -> None:
        if self._held and not self._route.versions() & {each.name for each in (self._held[-1], *incoming)}:
            raise ServerError(
                f"The vLLM server no longer holds {self._held[-1].name}: it has restarted, or another run uses it. "
                "The rollouts since then may come from other weights. Resume from the last checkpoint."
            )

    def _publish(self, tensors: Mapping[str, torch.Tensor], adapter_config: dict[str, object] | None) -> Version:
        return self.store.publish(tensors, adapter_config, self.next_label)

    def _send(self, version: Version) -> None:
        self._refuse_if_lost(version)
        if isinstance(self._route, AdapterRoute):
            self._route.load(version, beside=self._held[1 - self.adapter_slots :])
            return
        # Running requests are frozen, and keep their caches. Later ones salt the prefix cache with their version.
        try:
            self.connection.ask("/pause?mode=keep&clear_cache=false", {})
            # An earlier run has used the same salts, and nothing of ours is running yet.
            (self._route.overwrite if self._held else self._route.load)(version)
        except BaseException:
            with contextlib.suppress(Interrupted, ServerError):  # or it would hang whoever uses it next
                self.connection.ask("/resume", {})
            raise
        self.connection.ask("/resume", {})

    def _loaded(self, version: Version) -> None:
        if isinstance(self._route, AdapterRoute):
            # vLLM may read an adapter again for a running request, so the files outlast the unloading by one sync.
            self.store.keep_only(version, *self._held)
            self._held = [*self._held, version][-self.adapter_slots :]
        else:
            self.store.keep_only(version)
            self._held = [version]

"""Where a recipe runs and how its model is split, and the Accelerate config that says so."""

from dataclasses import dataclass
from typing import Any

from neuron_hf import hardware
from neuron_hf.errors import UsageError

FIELDS = {"instance": "str", "nodes": "int", "cores_per_node": "int", "dp_shard": "int | str"}
FIELDS |= dict.fromkeys(("tp", "cp", "ep"), "int")


@dataclass(frozen=True)
class Hardware:
    instance: str
    nodes: int
    cores_per_node: int
    dp_replicate: int
    dp_shard: int
    tp: int
    cp: int = 1
    ep: int = 1  # of the ranks that `dp_shard` and `cp` count

    @property
    def cores(self) -> int:
        return self.nodes * self.cores_per_node

    @property
    def sharded(self) -> bool:
        return self.dp_shard * self.cp * self.tp > 1

    @property
    def data_ranks(self) -> int:
        return self.dp_replicate * self.dp_shard

    def __str__(self) -> str:
        if self.nodes > 1:
            place = f"{self.nodes} x {self.instance}, {self.cores} cores"
        else:
            place = f"{self.instance}, {self.cores} core{'s' * (self.cores > 1)}"
        sizes = {"DP": self.dp_replicate, "FSDP": self.dp_shard, "CP": self.cp, "TP": self.tp}
        split = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
        split += f", EP {self.ep}" * (self.ep > 1)
        return f"{place}: {split}" if split else place


def lay_out(
    instance: str = "trn2.3xlarge",
    nodes: int = 1,
    cores_per_node: int = 1,
    dp_shard: int | str = 1,
    tp: int = 1,
    cp: int = 1,
    ep: int = 1,
) -> Hardware:
    """`dp_shard="all"` takes every core that `tp` and `cp` leave. Whatever all three leave holds replicas."""
    machine, cores = hardware.instance(instance), nodes * cores_per_node
    for name, size in {"nodes": nodes, "cores_per_node": cores_per_node, "tp": tp, "cp": cp, "ep": ep}.items():
        if size < 1:
            raise UsageError(f"hardware.{name} must be at least 1, not {size}")
    if cores_per_node > machine.cores:
        raise UsageError(f"hardware.cores_per_node is {cores_per_node}, but a {instance} has {machine.cores} cores")
    if nodes > 1 and not machine.efa_devices:
        raise UsageError(f"a {instance} has no EFA to join {nodes} nodes; set hardware=many-nodes")
    if cores_per_node % tp:
        raise UsageError(f"hardware.tp is {tp}, which does not divide a node's {cores_per_node} cores")
    if cores // tp % cp:
        raise UsageError(f"hardware.cp is {cp}, which does not divide {cores // tp} (cores / tp)")
    left = cores // tp // cp
    dp_shard = left if dp_shard == "all" else dp_shard
    if isinstance(dp_shard, str) or dp_shard < 1 or left % dp_shard:
        raise UsageError(f"hardware.dp_shard must be `all` or divide {left} (cores / tp / cp), not {dp_shard!r}")
    if dp_shard * cp % ep or min(ep, tp) > 1:
        raise UsageError(f"hardware.ep is {ep}. It must divide {dp_shard * cp} (dp_shard x cp), and needs a tp of 1")
    return Hardware(machine.name, nodes, cores_per_node, left // dp_shard, dp_shard, tp, cp, ep)


def check_heads(layout: Hardware, model_config: dict[str, Any]) -> None:
    heads = model_config.get("text_config", model_config).get("num_key_value_heads")
    if isinstance(heads, int) and heads % layout.tp:
        raise UsageError(f"hardware.tp is {layout.tp}, which must divide the model's {heads} key-value heads")
    heads = model_config.get("text_config", model_config).get("num_attention_heads")
    if isinstance(heads, int) and heads % (ranks := layout.tp * layout.cp):
        raise UsageError(f"hardware.tp x hardware.cp is {ranks}, which must divide the model's {heads} attention heads")


def accelerate_config(layout: Hardware) -> dict[str, Any]:
    """Precision is left to the recipe's `bf16`, and a node's rank and the first node's address to the launcher."""
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if layout.sharded else "MULTI_NEURON" if layout.cores > 1 else "NO",
        "num_machines": layout.nodes,
        "num_processes": layout.cores,
    }
    if layout.nodes > 1:
        config |= {"rdzv_backend": "static", "same_network": True}
    if layout.sharded:
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": True,
            "fsdp_state_dict_type": "FULL_STATE_DICT",
        }
    if layout.sharded and layout.dp_shard < layout.cores:
        sizes = {"dp_replicate": layout.dp_replicate, "dp_shard": layout.dp_shard, "tp": layout.tp}
        sizes |= {"cp": layout.cp} if layout.cp > 1 else {}
        config["parallelism_config"] = {f"parallelism_config_{name}_size": size for name, size in sizes.items()}
    return config

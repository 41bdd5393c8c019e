import copy
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from tests.backend.counting import counted, ones
from tests.backend.ranks import on_ranks
from tests.support import processes


def one_core_a_rank(rank):
    assert dist.get_backend() == dist.get_default_backend_for_device("neuron") == "neuron"
    with pytest.raises(RuntimeError, match="not this rank's core"):
        torch.ones(1, device=f"neuron:{1 - rank}")
    with pytest.raises(ValueError, match="not this rank's core"):
        torch.neuron.set_device(1 - rank)
    return str(ones(1).device), torch.neuron.device_count(), os.environ["NEURON_RT_VISIBLE_CORES"]


@pytest.mark.parametrize(("visible", "expected"), [("", "01"), ("2-3", "23"), ("3,1", "31")])
def test_each_rank_has_one_core(visible, expected):
    found = on_ranks(2, one_core_a_rank, NEURON_RT_VISIBLE_CORES=visible)
    assert found == [("neuron:0", 2, expected[0]), ("neuron:1", 2, expected[1])]


def start_on(cores, rank, folder):
    """Goes round the adapter, which would refuse these cores first."""
    os.environ.update(NEURON_RT_VISIBLE_CORES=cores[rank], LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        dist.distributed_c10d.init_process_group("neuron", f"file://{folder}/store", rank=rank, world_size=2)
    except RuntimeError as error:
        return str(error)
    return "started"


def start_two(cores):
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        return pool.starmap(start_on, [(cores, rank, os.getcwd()) for rank in range(2)], chunksize=1)


@pytest.mark.parametrize(
    ("cores", "outcome"),
    [
        (["1,2", "1,2"], "no_hier no_mesh"),
        (["2", "1"], "no_hier no_mesh"),
        (["2", "2"], "the same core"),
        (["2", "3"], "started"),
    ],
)
def test_the_runtime_connects_only_some_cores(cores, outcome):
    assert [outcome in said for said in processes.call(processes.NEURON, start_two, cores).value] == [True, True]


def init_after_use():
    torch.neuron.get_device_properties()
    with pytest.raises(AssertionError, match="before any use of the device"):
        dist.init_process_group("neuron", store=dist.HashStore(), rank=0, world_size=1)


def init_with_too_many_ranks():
    with pytest.raises(RuntimeError, match="at most 4 ranks"):
        dist.distributed_c10d.init_process_group("neuron", store=dist.HashStore(), rank=0, world_size=5)


@pytest.mark.parametrize("mistake", [init_after_use, init_with_too_many_ranks])
def test_a_wrong_start_is_refused(mistake):
    processes.call(processes.NEURON, mistake)


def collectives(rank):
    def mine():
        return (torch.arange(4.0) + 10 * rank).to("neuron")

    found = {}
    for op in ("SUM", "AVG", "MAX"):
        dist.all_reduce(values := mine(), getattr(dist.ReduceOp, op))
        found[op] = values.tolist()
    dist.broadcast(values := mine(), src=1)
    found["broadcast"] = values.tolist()
    dist.all_gather(parts := [ones(4), ones(4)], mine())
    found["all_gather"] = torch.cat(parts).tolist()
    dist.reduce_scatter(values := ones(2), list(mine().chunk(2)))
    found["reduce_scatter"] = values.tolist()
    dist.reduce_scatter_single(values := ones(2), kept := mine(), dist.ReduceOp.PREMUL_SUM(0.25))
    found["premultiplied"] = values.tolist(), kept.tolist()
    dist.all_to_all_single(values := ones(4), mine())
    found["all_to_all"] = values.tolist()
    transfers = [dist.P2POp(dist.isend, mine(), 1 - rank), dist.P2POp(dist.irecv, values, 1 - rank)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    found["exchange"] = values.tolist()
    dist.all_gather_object(objects := [None, None], {"rank": rank})
    return found | {"objects": objects}


def test_collectives_give_the_right_values():
    assert on_ranks(2, collectives)[1] == {
        "SUM": [10, 12, 14, 16],
        "AVG": [5, 6, 7, 8],
        "MAX": [10, 11, 12, 13],
        "broadcast": [10, 11, 12, 13],
        "all_gather": [0, 1, 2, 3, 10, 11, 12, 13],
        "reduce_scatter": [14, 16],
        "premultiplied": ([3.5, 4], [10, 11, 12, 13]),
        "all_to_all": [2, 3, 12, 13],
        "exchange": [0, 1, 2, 3],
        "objects": [{"rank": 0}, {"rank": 1}],
    }


def many_collectives(rank):
    return {tuple(collectives(rank)["reduce_scatter"]) for _ in range(20)}


def test_collectives_back_to_back_do_not_deadlock_with_gloos_threads():
    assert on_ranks(2, many_collectives) == [{(10, 12)}, {(14, 16)}]


def collective_counts(rank):
    short, long = ones(3), ones(5)
    with counted() as eager:
        for values in (short, short, long):
            dist.all_reduce(values)
        dist.all_reduce(long, dist.ReduceOp.MAX)
    summed = torch.compile(lambda x: functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1, backend="neuron")
    with counted() as compiled:
        result = summed(long)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda: dist.all_gather_object([None, None], rank), backend="neuron", fullgraph=True)()
    with counted() as barrier:
        dist.barrier()
    whole = long.long()
    with counted() as converted:
        dist.all_reduce(whole)
    return (
        (eager.programs, eager.launches, eager.syncs),
        (compiled.programs, compiled.launches),
        (barrier.syncs, converted.syncs),
        result.tolist(),
    )


def test_a_collective_compiles_once_a_shape_and_joins_a_graph():
    assert on_ranks(2, collective_counts) == [((3, 4, 0), (1, 1), (1, 1), [9.0] * 5)] * 2


def restrictions(rank):
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(RuntimeError, match="empty tensors"):
        dist.all_gather([ones(0)] * 3, ones(0))
    with pytest.raises(RuntimeError, match="ranks, not 3"):
        dist.all_to_all_single(ones(3), ones(3))
    pair = dist.new_group([0, 1])
    if rank < 2:
        with pytest.raises(RuntimeError, match="all ranks"):
            dist.barrier(pair)
        with pytest.raises(RuntimeError, match="uneven splits"):
            dist.all_to_all_single(ones(3), ones(3), [1, 2], [1, 2], group=pair)
    middle = dist.new_group([1, 2])
    if rank > 0:
        with pytest.raises(RuntimeError, match="no_hier no_mesh"):
            dist.all_reduce(ones(2), group=middle)
    with pytest.raises(RuntimeError, match="coalesced all_reduce with MAX"):
        functional.all_reduce_coalesced([ones(1), ones(2)], "max", dist.group.WORLD)
    dist.group.WORLD.bound_device_id = torch.device("neuron", rank)
    with pytest.raises(RuntimeError, match="does not support splitting"):
        dist.split_group(split_ranks=[[0, 1], [2]])
    dist.group.WORLD.bound_device_id = None
    gloo = dist.new_group(backend="gloo")
    with counted() as gained:
        dist.all_reduce(on_host := torch.ones(1), group=gloo)
        dist.all_gather_object([None] * 3, rank, group=gloo)
        dist.barrier(gloo)
    return on_host.item(), gained.launches, gained.syncs


def test_the_group_refuses_what_the_device_does_and_gloo_works_beside_it():
    assert on_ranks(3, restrictions) == [(3.0, 0, 0)] * 3


def crossing(rank):
    if rank == 1:
        dist.recv(values := ones(2), 0)
        return dist.send(values + 1, 0)
    sending = dist.isend(sent := ones(2), 1)
    with pytest.raises(RuntimeError, match="Use batch_isend_irecv"):
        dist.irecv(ones(2), 1)
    sending.wait()
    dist.recv(sent, 1)
    return sent.tolist()


def test_transfers_that_would_hang_are_refused():
    assert on_ranks(2, crossing)[0] == [2, 2]


class PartlyUsed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (torch.nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        return self.second(self.first(x).relu()).square().mean()


def data_parallel(rank):
    torch.manual_seed(0)
    reference, rows = PartlyUsed(), torch.randn(2, 5, 6)
    replicated, sharded = copy.deepcopy(reference).to("neuron"), copy.deepcopy(reference).to("neuron")
    fully_shard(sharded.first), fully_shard(sharded.second), fully_shard(sharded)
    wrapped = torch.nn.parallel.DistributedDataParallel(replicated, device_ids=[rank], find_unused_parameters=True)
    for _ in range(2):
        reference(rows).backward()
        wrapped(rows[rank].to("neuron")).backward()
        sharded(rows[rank].to("neuron")).backward()
    torch.testing.assert_close(replicated.first.weight.grad.cpu(), reference.first.weight.grad)
    torch.testing.assert_close(sharded.first.weight.grad.full_tensor().cpu(), reference.first.weight.grad)
    assert replicated.unused.weight.grad is None

    sharded.zero_grad()
    sharded.first.set_gradient_divide_factor(0.5)  # FSDP2 then asks for PREMUL_SUM
    sharded(rows[rank].to("neuron")).backward()
    torch.testing.assert_close(sharded.first.weight.grad.full_tensor().cpu(), 2 * reference.first.weight.grad)

    mesh = init_device_mesh("neuron", (2,))
    left, right = (
        distribute_tensor(rows[0], mesh, [Shard(1)]),
        distribute_tensor(rows[1].T.contiguous(), mesh, [Shard(0)]),
    )
    torch.testing.assert_close((left @ right).full_tensor().cpu(), rows[0] @ rows[1].T)
    torch.testing.assert_close(left.redistribute(mesh, [Shard(0)]).full_tensor().cpu(), rows[0])


def test_ddp_fsdp2_and_dtensor_match_one_process():
    on_ranks(2, data_parallel)

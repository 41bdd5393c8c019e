"""Run a function on several ranks, each a fork of a process that has not used the device."""

import datetime
import faulthandler
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

import torch.distributed as dist

from tests.support import processes


def on_ranks(size, function, **variables):
    """The value of `function(rank)` on each rank."""
    return processes.call(processes.NEURON, _launch, size, function, variables).value


def _launch(size, function, variables):
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(size))
    folder = Path(tempfile.mkdtemp())
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(rank, size, function, folder)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * size
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]


def _rank(rank, size, function, folder):
    faulthandler.dump_traceback_later(180, exit=True)  # a hang fails the test and shows where
    os.environ["LOCAL_RANK"] = str(rank)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("neuron", init_method=f"file://{folder}/store", rank=rank, world_size=size, timeout=timeout)
    (folder / str(rank)).write_bytes(pickle.dumps(function(rank)))
    dist.barrier()

import os
import sys

import pytest
import torch
import torch.nn.functional as F

from neuron_hf import backend
from tests.backend.counting import counted, ones
from tests.support import processes

# Each runs with 1, then with 2, 3 and 4. The number is how many programs the later three add.
KEYS = {
    "scalar operand": (lambda x, n: x * (n + 0.5), 0),
    "value of full": (lambda x, n: torch.full((91,), n, device="neuron"), 0),
    "value of masked_fill": (lambda x, n: x.masked_fill(x > 0, n), 0),
    "foreach scalars": (lambda x, n: torch._foreach_mul([x, x], [n + 0.5, 2.0]), 0),
    "offset of a contiguous view": (lambda x, n: x[n].exp(), 0),
    "views": (lambda x, n: x[:, :n].t().unsqueeze(0), 0),
    "empty tensors": (lambda x, n: x[:0, :n].exp(), 0),
    "index tensor": (lambda x, n: x.index_copy_(1, torch.tensor([n]).to("neuron"), x[:, :1]), 0),
    "shape": (lambda x, n: x[:n].tanh(), 3),
    "int or float scalar": (lambda x, n: x - (n if n % 2 else float(n)), 1),
    "offset of a strided view": (lambda x, n: x[:, n].exp(), 3),
    "strided destination": (lambda x, n: x[:, n].copy_(x[0, :5]), 3),
    "value of fill_": (lambda x, n: x.fill_(n + 10), 3),
    "bounds of arange": (lambda x, n: torch.arange(n, n + 91, device="neuron"), 3),
    "k of topk": (lambda x, n: x.topk(n), 3),
    "p of dropout": (lambda x, n: F.dropout(x, n / 10), 3),
    "index of select_backward": (lambda x, n: torch.ops.aten.select_backward(x[0], x.shape, 0, n), 3),
    "count of a mask": (lambda x, n: x[0][(torch.arange(91) < n).to("neuron")], 3),
    "count of nonzero": (lambda x, n: (torch.arange(91) < n).to("neuron").nonzero(), 0),
}


@pytest.mark.parametrize("case", KEYS)
def test_what_is_in_the_key(case):
    function, expected = KEYS[case]
    x = ones(5, 91)
    function(x, 1)
    with counted() as gained:
        for n in (2, 3, 4):
            function(x, n)
    assert gained.programs == expected


def test_fused_adam_is_one_program_whatever_the_rate():
    weights = [ones(93, requires_grad=True), ones(94, requires_grad=True)]
    optimizer = torch.optim.AdamW(weights, fused=True)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.5
    with counted() as gained:
        optimizer.step()
    assert (gained.programs, gained.launches, gained.syncs) == (0, 2, 0)  # the step counters, then the update
    assert weights[0][0].item() == pytest.approx(0.494, abs=1e-3)


def set_item(x, index, value):
    x[index] = value


# (syncs, fallbacks), given float32, int64 and bool tensors of 4 x 4
WAITS = {
    "item": (lambda x, i, m: x[0, 0].item(), 1, 0),
    "download": (lambda x, i, m: x.cpu(), 1, 0),
    "equal": (lambda x, i, m: torch.equal(x, x), 1, 0),
    "synchronize": (lambda x, i, m: torch.neuron.synchronize(), 1, 0),
    "empty_cache": (lambda x, i, m: torch.neuron.empty_cache(), 1, 0),
    "blocking upload": (lambda x, i, m: torch.tensor([1, 2], device="neuron"), 1, 0),
    "upload of one element": (lambda x, i, m: torch.tensor([1], device="neuron"), 0, 0),
    "non-blocking upload": (lambda x, i, m: torch.ones(2).to("neuron", non_blocking=True), 0, 0),
    "unpinned download": (lambda x, i, m: torch.empty(4, 4).copy_(x, non_blocking=True), 1, 0),
    "mask": (lambda x, i, m: x[m], 1, 0),
    "mask of nothing": (lambda x, i, m: x[~m], 1, 0),
    "masked_select": (lambda x, i, m: x.masked_select(~m), 1, 0),
    "tensor into a mask": (lambda x, i, m: set_item(x, m, x.flatten() * 2), 1, 0),
    "scalar into a mask": (lambda x, i, m: set_item(x, m, 2.0), 0, 0),
    "integer indices": (lambda x, i, m: set_item(x, i[0], x[i[0]]), 0, 0),
    "one_hot that counts": (lambda x, i, m: F.one_hot(i), 1, 0),
    "one_hot that is told": (lambda x, i, m: F.one_hot(i, 3), 0, 0),
    "histc that looks": (lambda x, i, m: x.histc(3), 1, 0),
    "histc that is told": (lambda x, i, m: i.int().histc(3, 0, 2), 0, 0),
    "int64 to float": (lambda x, i, m: i.float(), 1, 0),
    "int64 to bool": (lambda x, i, m: i.bool(), 1, 0),
    "float to int64": (lambda x, i, m: x.long(), 1, 0),
    "float64": (lambda x, i, m: x.double(), 1, 0),
    "casts by int32": (lambda x, i, m: (i.int().float(), i.int().long(), m.long()), 0, 0),
    "copy_ into 0-dim": (lambda x, i, m: x[0, 0].copy_(x[1, 1]), 1, 0),
    "clone and cast of 0-dim": (lambda x, i, m: x[0, 0].clone().bfloat16(), 0, 0),
    "broadcast into a view": (lambda x, i, m: x[:, :2].copy_(x[0, 2:] + 1), 1, 0),
    "multinomial": (lambda x, i, m: x.multinomial(1), 1, 1),
    "sort": (lambda x, i, m: x.sort(stable=True), 1, 1),
    "argsort": (lambda x, i, m: x.argsort(), 1, 1),
    "stable argsort": (lambda x, i, m: x.argsort(stable=True), 0, 0),
    "nansum": (lambda x, i, m: x.nansum(), 1, 1),
    "var": (lambda x, i, m: x.var(), 1, 1),
    "std": (lambda x, i, m: x.std(), 0, 0),
    "unique": (lambda x, i, m: i.unique(), 1, 1),
    "int64 matmul": (lambda x, i, m: i @ i, 1, 1),
    "int64 randint": (lambda x, i, m: torch.randint(5, (3,), device="neuron"), 1, 1),
    "vector norm": (lambda x, i, m: x.norm(), 0, 0),
}


@pytest.mark.parametrize("case", WAITS)
def test_what_makes_the_host_wait(case):
    function, *expected = WAITS[case]
    tensors = ones(4, 4), ones(4, 4, dtype=torch.int64), ones(4, 4, dtype=torch.bool)
    with counted() as gained:
        function(*tensors)
    assert [gained.syncs, gained.fallbacks] == expected


def test_flops_and_bytes_of_a_program():
    left, right = ones(7, 11, dtype=torch.bfloat16), ones(11, 13, dtype=torch.bfloat16)
    with counted() as gained:
        left @ right, left @ right
    program = backend.programs()[-1]
    assert (program.name, program.launches, program.flops) == ("aten::mm", 2, {"bfloat16": 2 * 7 * 11 * 13})
    assert gained.moved_bytes == 2 * program.moved_bytes == 2 * 2 * (7 * 11 + 11 * 13 + 7 * 13)
    assert gained.flops == 4 * 7 * 11 * 13


def test_flops_agree_with_torchs_counter():
    from torch.utils.flop_counter import FlopCounterMode

    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ConvTranspose2d(4, 2, 2), torch.nn.Linear(7, 5))
    with FlopCounterMode(display=False) as reference:
        layers(torch.ones(2, 3, 8, 8)).sum().backward()
    with counted() as gained:
        layers.to("neuron")(ones(2, 3, 8, 8)).sum().backward()
    assert gained.flops == reference.get_total_flops()


ROW_OPS = {
    "index_select": lambda table, index, rows: table.index_select(0, index),
    "embedding": lambda table, index, rows: F.embedding(index, table),
    "index": lambda table, index, rows: table[index],
    "index_copy_": lambda table, index, rows: table.index_copy_(0, index, rows),
    "index_put_": lambda table, index, rows: table.index_put_((index,), rows),
    "scatter_": lambda table, index, rows: table.scatter_(0, index[:, None].expand(2, 16), rows),
}


@pytest.mark.parametrize("case", ROW_OPS)
def test_indexing_moves_only_its_rows(case):
    table, index, rows = ones(1000, 16), torch.tensor([3, 5], device="neuron"), ones(2, 16)
    with counted() as gained:
        ROW_OPS[case](table, index, rows)
    assert gained.moved_bytes == 2 * rows.nbytes + index.nbytes


def test_sources_name_the_line_that_caused_it():
    x = ones(97, requires_grad=True)
    loss = x.sinh().sum()
    backend.record_sources()
    try:
        first = sys._getframe().f_lineno + 1
        x.detach().cumprod(0)
        loss.backward()
    finally:
        backend.record_sources(False)
    noted = {source[:3] for source in backend.sources()}
    assert ("fallback", "aten::cumprod", f"{__file__}:{first}") in noted
    assert ("sync", "fallback: aten::cumprod", f"{__file__}:{first}") in noted
    assert ("compile", "aten::cosh", f"{__file__}:{first + 1}") in noted


def small_job(variables):
    os.environ.update(variables)
    ones(3).exp()
    return backend.counters().programs, backend.counters().disk_hits


def test_a_second_process_finds_the_programs_on_disk(tmp_path):
    def run(**variables):
        variables["TORCH_NEURONX_NEFF_CACHE_DIR"] = str(tmp_path)
        return processes.call(processes.NEURON, small_job, variables).value

    assert [run(), run()] == [(2, 0), (2, 2)]
    assert run(NEURON_CC_FLAGS="-O2") == run(TORCH_NEURONX_NEFF_DISABLE_CACHE="1") == (2, 0)

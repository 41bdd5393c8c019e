"""The model's limits. Each case is a pair of kernels a step apart: the first must run, and the second must not."""

import importlib

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
import torch

F32, BF16, I32 = nl.float32, nl.bfloat16, nl.int32


def sbuf(*shape, dtype=F32):
    return nl.zeros(shape, dtype)


def psum(*shape, dtype=F32):
    return nl.ndarray(shape, dtype, nl.psum)


def hbm(*shape, dtype=F32):
    return nl.ndarray(shape, dtype, nl.shared_hbm)


def stored(tile):
    out = hbm(*tile.shape, dtype=tile.dtype)
    nl.store(out, tile)
    return out


def run(body, x=None, cores=1):
    return nki.simulate(nki.jit(lambda x: body(x))[cores])(np.ones((2, 2), np.float32) if x is None else x)


def matmul(dst, accumulate=False):
    nisa.nc_matmul(dst, sbuf(4, dst.shape[0]), sbuf(4, dst.shape[1]), accumulate=accumulate)


def alive_together(make, count):
    tiles = [make() for _ in range(count)]
    for tile in tiles + tiles:
        nisa.memset(tile, 0)


def accumulate_after(first):
    dst = psum(4, 4)
    first(dst)
    matmul(dst, accumulate=True)


LIMITS = [
    ("at most 128 partitions", lambda n: sbuf(n, 1), 128, 129),
    ("at least 2 dimensions", lambda shape: sbuf(*shape), (4, 1), (4,)),
    ("not a dtype", lambda dtype: nl.ndarray((1, 1), dtype), F32, np.float32),
    ("not a buffer", lambda buffer: nl.ndarray((1, 1), F32, buffer), nl.sbuf, "sbuf"),
    ("SBUF has", lambda n: alive_together(lambda: sbuf(1, 1024), n), 48, 49),
    ("SBUF has", lambda dtype: sbuf(1, 98304, dtype=dtype), BF16, F32),
    ("PSUM has", lambda n: alive_together(lambda: psum(1, 1), n), 8, 9),
    ("out of bounds", lambda n: sbuf(4, 8)[:, 4:n], 8, 9),
    ("multiple of 32", lambda n: nisa.memset(sbuf(128, 1)[nl.ds(n, 8), :], 0), 96, 8),
    ("multiple of 64", lambda n: nisa.memset(sbuf(128, 1)[nl.ds(n, 33), :], 0), 64, 32),
    ("between partitions", lambda shape: sbuf(4, 8).reshape(shape), (4, 2, 4), (8, 4)),
    ("contiguous", lambda n: hbm(4, 8)[:, 0:n].reshape((4 * n,)), 8, 4),
    ("dma_copy: src", lambda make: nisa.dma_copy(hbm(2, 2), make(2, 2)), sbuf, psum),
    ("number of elements", lambda n: nisa.dma_copy(hbm(2, 2), sbuf(2, n)), 2, 1),
    ("one dtype", lambda dtype: nisa.dma_transpose(sbuf(2, 3), hbm(3, 2, dtype=dtype)), F32, BF16),
    ("transposed", lambda shape: nisa.dma_transpose(sbuf(2, 3), hbm(*shape)), (3, 2), (2, 3)),
    ("nc_matmul: dst must be a", lambda make: matmul(make(4, 4)), psum, sbuf),
    ("nc_matmul: moving must be", lambda make: nisa.nc_matmul(psum(2, 2), sbuf(2, 2), make(2, 2)), sbuf, hbm),
    ("over 512 columns", lambda n: matmul(psum(4, n)), 512, 513),
    ("over 128 columns", lambda n: nisa.nc_matmul(psum(128, 1), sbuf(1, n), sbuf(1, 1)), 128, 129),
    ("differ in their partitions", lambda n: nisa.nc_matmul(psum(1, 1), sbuf(2, 1), sbuf(n, 1)), 2, 3),
    ("one PSUM bank", lambda n: matmul(psum(4, 1024)[:, nl.ds(n, 512)]), 512, 256),
    ("dst must be float32", lambda dtype: matmul(psum(4, 4, dtype=dtype)), F32, BF16),
    ("both must be", lambda dtype: nisa.nc_matmul(psum(1, 1), sbuf(1, 1), sbuf(1, 1, dtype=dtype)), F32, BF16),
    ("what a matmul wrote", accumulate_after, matmul, lambda dst: nisa.memset(dst, 0)),
    ("what a matmul wrote", accumulate_after, matmul, lambda dst: None),
    ("nothing is broadcast", lambda n: nl.add(sbuf(4, 4), sbuf(4, n)), 4, 1),
    ("nothing is broadcast", lambda n: nl.add(sbuf(4, 4), sbuf(n, 4)), 4, 1),
    ("data2 must be", lambda make: nl.add(sbuf(2, 2), make(2, 2)), psum, hbm),
    ("at most one input", lambda make: nl.add(psum(2, 2), make(2, 2)), sbuf, psum),
    ("must be float32", lambda t: nisa.tensor_scalar(sbuf(2, 2), sbuf(2, 2), nl.add, sbuf(2, 1, dtype=t)), F32, I32),
    ("not one column", lambda n: nisa.activation(sbuf(2, 2), nl.exp, sbuf(2, 2), bias=sbuf(2, n)), 1, 2),
    ("the operator is", lambda op: nisa.tensor_tensor(sbuf(1, 1), sbuf(1, 1), sbuf(1, 1), op), nl.add, np.add),
    ("the operator is", lambda op: nisa.tensor_reduce(sbuf(2, 1), op, sbuf(2, 2), 1), nl.maximum, nl.equal),
    ("last free axes", lambda axis: nisa.tensor_reduce(sbuf(2, 1), nl.add, sbuf(2, 2), axis), 1, 0),
    ("iota: dst", lambda make: nisa.iota(make(2, 3), [[1, 3]]), sbuf, psum),
    ("multiply to the free size", lambda n: nisa.iota(sbuf(2, 3), [[1, n]]), 3, 4),
    ("does not suit", lambda value: nisa.memset(sbuf(1, 1, dtype=I32), value), 0, 0.0),
]


@pytest.mark.parametrize(("message", "body", "allowed", "refused"), LIMITS, ids=[limit[0] for limit in LIMITS])
def test_a_limit_holds(message, body, allowed, refused):
    def kernel(choice):
        def discarding(_):
            body(choice)

        return discarding

    run(kernel(allowed))
    with pytest.raises(ValueError, match=message):
        run(kernel(refused))


def test_results_must_be_in_shared_hbm():
    for buffer in (nl.sbuf, nl.private_hbm):
        with pytest.raises(ValueError, match=r"nl\.shared_hbm"):
            run(lambda x, buffer=buffer: nl.ndarray((1, 1), F32, buffer))


def test_the_old_dialect_and_what_is_not_modelled_are_refused():
    def assign(x):
        x[...] = sbuf(2, 2)

    with pytest.raises(ValueError, match="cannot be assigned"):
        run(assign)
    with pytest.raises(TypeError, match="mask"):
        run(lambda x: nl.load(x, mask=None))
    with pytest.raises(ValueError, match="only inside a kernel"):
        sbuf(1, 1)
    for module, name in [(nl, "mgrid"), (nl, "int64"), (nisa, "Tensor"), (nisa, "core_barrier"), (nki, "baremetal")]:
        with pytest.raises(AttributeError, match=f"model of NKI has no {module.__name__}.{name}"):
            getattr(module, name)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("nki.tensors")


def test_a_tile_frees_its_room_after_its_last_use():
    def one_after_another(x):
        tiles = [sbuf(1, 40000) for _ in range(3)]
        return stored(tiles[-1][:, 0:1])

    assert run(one_after_another) == 0


def test_fresh_memory_is_poisoned():
    floats, integers, untouched = run(lambda x: (stored(nl.ndarray((1, 2), BF16)), hbm(1, dtype=I32), hbm(3)))
    assert np.isnan(floats).all() and integers == 4 and np.isnan(untouched).all()


def test_bfloat16_rounds_as_torch_does():
    values = torch.cat([torch.randn(99), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, torch.inf, torch.nan])])[None]
    result = run(lambda x: stored(nl.copy(nl.load(x, dtype=BF16), dtype=F32)), values)
    torch.testing.assert_close(result, values.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_integers_are_exact_only_in_tensor_tensor():
    def both(x):
        tile = nl.load(x)
        return stored(nl.add(tile, tile)), stored(nl.multiply(tile, 2))

    assert run(both, np.array([[2**24 + 1]], np.int32)) == (2**25 + 2, 2**25)


def test_a_row_sum_follows_its_command():
    def sums(x):
        out = sbuf(2, 5)
        for place, name in enumerate(["idle", "reset_reduce", "reduce", "idle", "reset"]):
            command = getattr(nisa.reduce_cmd, name)
            nisa.activation(sbuf(2, 2), nl.copy, nl.load(x), None, 1.0, nl.add, out[:, place], command)
        return stored(out)

    np.testing.assert_array_equal(run(sums)[0], [np.nan, 2, 4, 4, 0])


def test_a_reused_psum_tile_keeps_growing_unless_told_otherwise():
    def products(x):
        tile, out, product = nl.load(x), sbuf(2, 3), psum(2, 1)
        for place, accumulate in enumerate([None, None, False]):
            nisa.nc_matmul(product, tile, tile[:, 0], accumulate=accumulate)
            nisa.tensor_copy(out[:, place], product)
        return stored(out)

    assert run(products)[0].tolist() == [2, 4, 2]


def test_log_is_nan_outside_its_range():
    result = run(lambda x: stored(nl.log(nl.load(x))), np.array([[1, 2.0**-65]], np.float32))
    np.testing.assert_array_equal(result, [[0, np.nan]])


def test_two_cores_cannot_race():
    def same_place(x):
        return stored(nl.add(sbuf(1, 1), float(nl.program_id(0))))

    def read_the_other(x):
        scratch, out, core = hbm(2, 1), hbm(2, 1), nl.program_id(0)
        nl.store(scratch[core : core + 1, :], sbuf(1, 1))
        nl.store(out[core : core + 1, :], nl.load(scratch[0:1, :]))
        return out

    with pytest.raises(ValueError, match="different values"):
        run(same_place, cores=2)
    np.testing.assert_array_equal(run(read_the_other, cores=2), [[0], [np.nan]])

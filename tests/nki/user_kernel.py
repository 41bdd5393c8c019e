"""An element-wise kernel that knows nothing of neuron-hf."""

import nki
import nki.isa as nisa
import nki.language as nl


@nki.jit
def scaled_sum(a, b, alpha=1.0):
    assert a.shape == b.shape, f"{a.shape} and {b.shape} differ"
    rows, columns = a.shape
    out = nl.ndarray(a.shape, dtype=a.dtype, buffer=nl.shared_hbm)
    for top in range(0, rows, nl.tile_size.pmax):
        part = nl.ds(top, min(nl.tile_size.pmax, rows - top))
        left = nl.ndarray(a[part, :].shape, dtype=a.dtype, buffer=nl.sbuf)
        nisa.dma_copy(dst=left, src=a[part, :])
        nisa.tensor_scalar(dst=left, data=left, op0=nl.multiply, operand0=alpha)
        nl.store(out[part, 0:columns], nl.add(left, nl.load(b[part, 0:columns])))
    return out

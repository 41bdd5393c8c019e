"""Notes what the code of a miniature does that one fixed program could not do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from neuron_hf.model.inspection import Unsupported

_aten = torch.ops.aten
_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class _WithoutReads(TorchFunctionMode):
    """On the host these take no op."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if func in (Tensor.tolist, Tensor.numpy):
            raise Unsupported(f"what it does depends on its values, through `{func.__name__}`")
        return func(*args, **kwargs or {})


class StaticOps(TorchDispatchMode):
    """Raises `Unsupported` at an op whose shape depends on values, or whose value Python reads."""

    def __enter__(self) -> "StaticOps":
        self._reads = _WithoutReads().__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._reads.__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if func in (_aten.index.Tensor, _aten.index_put_.default, _aten.index_put.default):
            is_dynamic = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_sized = (kwargs or {}).get("output_size") is not None
            is_dynamic = bool(_BY_VALUES & set(func.tags)) and not is_sized and func is not _aten.one_hot.default
        if is_dynamic:
            raise Unsupported(f"what it does depends on its values, through `{func.overloadpacket.__name__}`")
        return func(*args, **kwargs or {})


class TokenWiseOps(StaticOps):
    """Also raises at what a few tokens might not show: noise, state, and any use of a token's place in its row."""

    def __init__(self, tokens: int, buffers: Sequence[Tensor]) -> None:
        super().__init__()
        self.tokens, self.in_layer = tokens, False
        self._buffers = set(map(id, buffers))

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported("it draws noise other than dropout")
        if func._schema.is_mutable and id(args[0]) in self._buffers:
            raise Unsupported("it keeps statistics of its batches")
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.in_layer and isinstance(result, Tensor):
            is_count = func.overloadpacket is _aten.arange and len(result) == self.tokens
            if is_count or result.shape.count(self.tokens) > 1:
                raise Unsupported("a layer uses the places of its tokens outside attention")
        return result


class WithoutDropout(TorchFunctionMode):
    """Tells `dropped` of each dropout, and keeps all values."""

    def __init__(self, dropped: Callable[[], None]) -> None:
        super().__init__()
        self._dropped = dropped

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if func is not nn.functional.dropout:
            return func(*args, **kwargs or {})
        if kwargs["training"] and kwargs["p"]:
            self._dropped()
        return args[0]

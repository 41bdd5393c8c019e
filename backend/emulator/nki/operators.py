"""The functions of the Vector and Scalar engines, on float32 arrays. The hardware only approximates the activations."""

from collections.abc import Callable

import numpy as np

REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
BINARY: dict[str, np.ufunc] = REDUCTIONS | {
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
}
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "copy": lambda x: x,
    "exp": np.exp,
    "tanh": np.tanh,
    "square": np.square,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    # Outside their ranges these two give wrong numbers on the hardware, and NaN here.
    "log": lambda x: np.where((x >= 2.0**-64) & (x <= 2.0**64), np.log(x), np.nan),
    "reciprocal": lambda x: np.where((np.abs(x) >= 2.0**-42) & (np.abs(x) <= 2.0**42), 1 / x, np.nan),
}

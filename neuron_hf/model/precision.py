"""The dtype in which the device multiplies."""

import torch

from neuron_hf.backend import DEVICE


def compute_dtype(otherwise: torch.dtype) -> torch.dtype:
    return torch.get_autocast_dtype(DEVICE) if torch.is_autocast_enabled(DEVICE) else otherwise

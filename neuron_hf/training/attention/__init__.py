"""Attention for rows that hold several sequences end to end. Nothing here is as large as a length times a length."""

from neuron_hf.training.attention.rows import Rows, Unfolding

__all__ = ["Rows", "Unfolding"]

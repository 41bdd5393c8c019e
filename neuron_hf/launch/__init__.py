"""Starts a job on this machine or on a cluster. Only the start of a node's ranks, and `--config`, import torch."""

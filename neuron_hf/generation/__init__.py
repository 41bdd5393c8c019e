"""Generation on fixed shapes: no program depends on a prompt's length or on the number of rows."""

from neuron_hf.generation.engine import Engine, engine_for

__all__ = ["Engine", "engine_for"]

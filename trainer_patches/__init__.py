"""Thin adapters onto TRL, Transformers, Accelerate and PEFT, one concern a file. `registry` lists and applies them."""

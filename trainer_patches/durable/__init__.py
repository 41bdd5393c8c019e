"""The parts of the `durable_checkpoints` adapter."""

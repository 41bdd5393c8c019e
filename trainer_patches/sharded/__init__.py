"""The parts of the `sharded_loading` and `sharded_checkpoints` adapters that need Transformers to have loaded."""

"""Training runs as YAML in TRL's argument names. `catalog` resolves them, and `python -m` on this package runs one."""

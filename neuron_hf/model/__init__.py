"""How a stock Transformers model is driven on fixed shapes. Scoring and generation both build on this."""

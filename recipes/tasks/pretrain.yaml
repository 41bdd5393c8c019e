# Documents are joined and cut into full rows, so no text is lost to `max_length`.
description: Continued pre-training on raw text
extends: sft
dataset_name: wikimedia/wikipedia
dataset_config: 20231101.simple
packing: true
packing_strategy: wrapped
learning_rate: 5.0e-5
weight_decay: 0.1
adam_beta2: 0.95

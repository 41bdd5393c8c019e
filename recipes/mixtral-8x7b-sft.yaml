description: Full SFT of a mixture of experts
model: mixtral-8x7b
task: sft
hardware: many-nodes
hardware.nodes: 8  # one layer's experts, gathered and at work, take 22 GiB of each core
max_length: 1024
learning_rate: 1.0e-5

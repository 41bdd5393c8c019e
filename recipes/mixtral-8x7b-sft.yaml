description: Full SFT of a mixture of experts
model: mixtral-8x7b
task: sft
hardware: many-nodes
hardware.ep: 2  # a whole layer's experts, gathered and with their gradients, would fill a core
max_length: 4096
learning_rate: 1.0e-5

description: Full SFT of a mixture of experts
model: mixtral-8x7b
task: sft
hardware: many-nodes
max_length: 1024
learning_rate: 1.0e-5

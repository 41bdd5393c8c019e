description: Full SFT on chats
model: llama-3.1-405b
task: sft
hardware: many-nodes
hardware.nodes: 16
hardware.tp: 8
max_length: 1024
learning_rate: 5.0e-6

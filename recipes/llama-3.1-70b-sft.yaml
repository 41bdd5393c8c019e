description: Full SFT on chats
model: llama-3.1-70b
task: sft
hardware: many-nodes
hardware.tp: 4
learning_rate: 1.0e-5
gradient_accumulation_steps: 2

description: Full SFT of a mixture of experts
model: qwen3-30b-a3b
task: sft
hardware: 64-cores-fsdp
max_length: 4096
learning_rate: 1.0e-5

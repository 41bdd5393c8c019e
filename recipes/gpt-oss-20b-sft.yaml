description: Full SFT of a mixture of experts
model: gpt-oss-20b
task: sft
hardware: 64-cores-fsdp
max_length: 1024
learning_rate: 1.0e-5

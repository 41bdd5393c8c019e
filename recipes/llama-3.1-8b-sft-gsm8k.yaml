description: Full SFT on GSM8K
model: llama-3.1-8b
task: gsm8k
hardware: 64-cores-fsdp
learning_rate: 1.0e-5

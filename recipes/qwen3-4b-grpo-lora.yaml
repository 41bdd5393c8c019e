description: GRPO with LoRA on GSM8K
model: qwen3-4b-instruct
task: [grpo, lora]
hardware: 4-cores
learning_rate: 1.0e-5

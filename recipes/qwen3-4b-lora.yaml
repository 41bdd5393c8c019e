description: LoRA on chats, on one core
model: qwen3-4b-instruct
task: [sft, lora]
hardware: 1-core
gradient_accumulation_steps: 16

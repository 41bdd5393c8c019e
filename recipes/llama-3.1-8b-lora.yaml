description: LoRA on chats
model: llama-3.1-8b
task: [sft, lora]
hardware: 4-cores-fsdp
gradient_accumulation_steps: 8

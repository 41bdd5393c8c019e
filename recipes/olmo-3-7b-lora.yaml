description: LoRA on chats
model: olmo-3-7b
task: [sft, lora]
hardware: 4-cores-fsdp
gradient_accumulation_steps: 8

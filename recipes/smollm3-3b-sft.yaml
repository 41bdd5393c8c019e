description: Full SFT on chats, on one chip
model: smollm3-3b
task: sft
hardware: 4-cores-fsdp
gradient_accumulation_steps: 8

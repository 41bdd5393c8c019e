description: SFT on chats
model: qwen3-0.6b
task: sft
hardware: 4-cores
per_device_train_batch_size: 2
gradient_accumulation_steps: 4

description: GRPO with LoRA and completions of 32K tokens
model: qwen3-8b
task: [grpo, lora]
hardware: 64-cores-fsdp
hardware.tp: 8
max_completion_length: 32768
per_device_train_batch_size: 1
per_device_eval_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1.0e-5

description: LoRA on GSM8K
model: llama-3-8b
task: [gsm8k, lora]
hardware: 4-cores-fsdp
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
gradient_accumulation_steps: 2

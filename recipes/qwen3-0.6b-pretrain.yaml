description: Continued pre-training on raw text
model: qwen3-0.6b-base
task: pretrain
hardware: 4-cores
per_device_train_batch_size: 2
gradient_accumulation_steps: 8

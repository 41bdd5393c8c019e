description: GRPO on bundled sums, small enough for the emulator
model: smollm2-135m
task: grpo
hardware: 1-core
dataset_name: data/sums-grpo
dataset_columns: null
max_steps: 8
max_completion_length: 12
per_device_train_batch_size: 16
learning_rate: 2.0e-5
save_strategy: "no"

description: SFT on bundled sums, small enough for the emulator
model: smollm2-135m
task: sft
hardware: 1-core
dataset_name: data/sums-sft
max_length: 128
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
learning_rate: 1.0e-4
logging_steps: 1
eval_strategy: epoch
eval_on_start: true
save_strategy: "no"

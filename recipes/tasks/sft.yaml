description: Supervised fine-tuning on chats
trainer: sft
dataset_name: trl-lib/Capybara
max_length: 2048
per_device_train_batch_size: 1
per_device_eval_batch_size: 1
num_train_epochs: 1
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
# bf16 arithmetic on fp32 weights: a bf16 weight would round most updates of this size away.
dtype: float32
bf16: true
logging_steps: 10
save_steps: 500
save_total_limit: 2
enable_jit_checkpoint: true
report_to: none

description: On-policy distillation; set teacher_model_name_or_path
trainer: distillation
dataset_name: openai/gsm8k
dataset_config: main
dataset_columns:
  prompt:
    - role: user
      content: "{question}"
max_completion_length: 512
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
num_train_epochs: 1
learning_rate: 1.0e-5
dtype: float32
bf16: true
logging_steps: 1
save_steps: 100
save_total_limit: 2
enable_jit_checkpoint: true
report_to: none

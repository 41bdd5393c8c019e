description: GRPO on GSM8K, rewarded for the right number
trainer: grpo
dataset_name: openai/gsm8k
dataset_config: main
dataset_columns:
  prompt:
    - role: user
      content: "{question}\nThink step by step, and end with the number alone."
  answer: answer
reward_funcs: [neuron_hf.recipes.rewards.last_number]
num_generations: 8
max_completion_length: 512
per_device_train_batch_size: 8
per_device_eval_batch_size: 8
num_train_epochs: 1
learning_rate: 1.0e-6
lr_scheduler_type: constant
dtype: float32
bf16: true
logging_steps: 1
save_steps: 100
save_total_limit: 2
enable_jit_checkpoint: true
report_to: none

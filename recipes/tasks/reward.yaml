description: A reward model, from pairs of a chosen and a rejected answer
extends: sft
trainer: reward
dataset_name: trl-lib/ultrafeedback_binarized
max_length: 1024
learning_rate: 1.0e-5
lora_task_type: SEQ_CLS  # under LoRA, the new head must be trained and saved too

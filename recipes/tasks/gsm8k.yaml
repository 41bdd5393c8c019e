# Plain text, so that a base model with no chat template can learn it. The loss is on the answer alone.
description: Supervised fine-tuning on GSM8K, as plain text
extends: sft
dataset_name: openai/gsm8k
dataset_config: main
dataset_columns:
  prompt: "Question: {question}\nAnswer:"
  completion: " {answer}"
max_length: 512
num_train_epochs: 2
eval_strategy: epoch

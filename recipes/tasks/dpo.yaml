description: DPO on pairs of a chosen and a rejected answer
extends: sft
trainer: dpo
dataset_name: trl-lib/ultrafeedback_binarized
max_length: 1024
learning_rate: 5.0e-7
beta: 0.1

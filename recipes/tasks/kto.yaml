description: KTO on single answers, each labelled good or bad
extends: sft
trainer: kto
dataset_name: trl-lib/kto-mix-14k
max_length: 1024
# KTO estimates its KL term from the other rows of a batch.
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
learning_rate: 5.0e-7
beta: 0.1

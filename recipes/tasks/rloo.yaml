description: RLOO on GSM8K, rewarded for the right number
extends: grpo
trainer: rloo
num_generations: 4

description: LoRA on chats about images
model: qwen2-vl-2b
task: [sft, lora]
hardware: 4-cores
dataset_name: trl-lib/llava-instruct-mix
# Truncation would cut through an image's tokens.
max_length: null
gradient_accumulation_steps: 8

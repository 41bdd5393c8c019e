description: DPO on preference pairs
model: qwen3-0.6b
task: dpo
hardware: 4-cores
gradient_accumulation_steps: 8

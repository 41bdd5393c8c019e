description: QLoRA of a 27B model on one core
model: gemma-2-27b
task: [sft, qlora]
hardware: 1-core
attn_implementation: eager  # SDPA would drop Gemma 2's soft-cap
gradient_accumulation_steps: 8

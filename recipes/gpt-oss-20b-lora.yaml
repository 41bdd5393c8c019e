description: LoRA of a mixture of experts that stay in MXFP4, on one chip
model: gpt-oss-20b
task: [sft, lora]
hardware: 4-cores-fsdp
max_length: 4096
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]
gradient_accumulation_steps: 2

description: LoRA of a hybrid with linear attention, on chats
model: qwen3.5-9b
task: [sft, lora]
hardware: 4-cores-fsdp
# Three layers in four have linear attention, whose projections have other names.
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, in_proj_qkv, in_proj_z, out_proj, gate_proj, up_proj, down_proj]
gradient_accumulation_steps: 8

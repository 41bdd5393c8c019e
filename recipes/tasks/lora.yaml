# Goes after another task, as in `task: [sft, lora]`. The frozen weights are bf16, and PEFT keeps adapters in fp32.
description: LoRA; it goes after another task, as in task=[sft,lora]
use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
learning_rate: 2.0e-4
dtype: bfloat16

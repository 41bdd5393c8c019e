# Goes after another task, as in `task: [sft, qlora]`. It needs bitsandbytes.
description: LoRA on 4-bit weights; it goes after another task
extends: lora
load_in_4bit: true
bnb_4bit_quant_type: nf4
use_bnb_nested_quant: true

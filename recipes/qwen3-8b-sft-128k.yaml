description: Full SFT on rows of 128K tokens
model: qwen3-8b
task: sft
hardware: 64-cores-fsdp
hardware.cp: 16
max_length: 131072  # the model was trained to 40,960; for longer samples, its makers advise YaRN in its config
packing: true
learning_rate: 1.0e-5

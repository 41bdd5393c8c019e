description: GRPO on GSM8K
model: qwen3-0.6b
task: grpo
hardware: 4-cores
chat_template_kwargs: {enable_thinking: false}

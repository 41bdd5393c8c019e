# The published experts are MXFP4. They stay so under LoRA, and are expanded to be trained.
model_name_or_path: openai/gpt-oss-20b
model_config:
  model_type: gpt_oss
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  max_position_embeddings: 131072
  tie_word_embeddings: false
  num_local_experts: 32
  num_experts_per_tok: 4
  sliding_window: 128
  quantization_config:
    quant_method: mxfp4

model_name_or_path: Qwen/Qwen3-4B-Instruct-2507
model_config:
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 2560
  intermediate_size: 9728
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 262144
  tie_word_embeddings: true

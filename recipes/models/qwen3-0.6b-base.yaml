model_name_or_path: Qwen/Qwen3-0.6B-Base
model_config:
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 1024
  intermediate_size: 3072
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 32768
  tie_word_embeddings: true

model_name_or_path: google/gemma-2-27b-it
model_config:
  model_type: gemma2
  vocab_size: 256000
  hidden_size: 4608
  intermediate_size: 36864
  num_hidden_layers: 46
  num_attention_heads: 32
  num_key_value_heads: 16
  head_dim: 128
  query_pre_attn_scalar: 144
  max_position_embeddings: 8192
  tie_word_embeddings: true

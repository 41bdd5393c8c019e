model_name_or_path: meta-llama/Llama-3.1-405B-Instruct
model_config:
  model_type: llama
  vocab_size: 128256
  hidden_size: 16384
  intermediate_size: 53248
  num_hidden_layers: 126
  num_attention_heads: 128
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 131072
  tie_word_embeddings: false

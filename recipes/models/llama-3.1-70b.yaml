model_name_or_path: meta-llama/Llama-3.1-70B-Instruct
model_config:
  model_type: llama
  vocab_size: 128256
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 131072
  tie_word_embeddings: false

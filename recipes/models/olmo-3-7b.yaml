model_name_or_path: allenai/Olmo-3-7B-Instruct
model_config:
  model_type: olmo3
  vocab_size: 100278
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  sliding_window: 4096
  tie_word_embeddings: false

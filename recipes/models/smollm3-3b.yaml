model_name_or_path: HuggingFaceTB/SmolLM3-3B
model_config:
  model_type: smollm3
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 11008
  num_hidden_layers: 36
  num_attention_heads: 16
  num_key_value_heads: 4
  max_position_embeddings: 65536
  tie_word_embeddings: true

model_name_or_path: Qwen/Qwen2-VL-2B-Instruct
model_config:
  model_type: qwen2_vl
  tie_word_embeddings: true
  text_config:
    vocab_size: 151936
    hidden_size: 1536
    intermediate_size: 8960
    num_hidden_layers: 28
    num_attention_heads: 12
    num_key_value_heads: 2
    max_position_embeddings: 32768
    rope_parameters: {rope_type: default, rope_theta: 1000000.0, mrope_section: [16, 24, 24]}
  vision_config:
    depth: 32
    embed_dim: 1280
    num_heads: 16
    hidden_size: 1536

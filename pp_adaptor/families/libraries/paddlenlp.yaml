title: PaddleNLP
package: paddlenlp
trainer: true
root: "{family}"
head: hidden_by_vocab
config_mark: paddlenlp_version
own_settings:
  - "*_parallel_degree"
  - "use_flash_attention*"
  - "*long_sequence_*"
  - "rope_scaling_*"
  - virtual_pp_degree
  - alibi
  - use_fast_layer_norm
  - use_last_token_for_generation
  - immediate_clear_past_key_value
arguments:
  mp: tensor_parallel_degree
  pp: pipeline_parallel_degree
  vp: virtual_pp_degree
  sharding: sharding_parallel_degree
builds:
  ignores: {mlp_bias: false}
  ignores_nested_rope: true
  rope_scalings: [llama3]
  rope_kind_key: rope_type
  scaling_key: rope_scaling_type

title: PaddleNLP
package: paddlenlp
trainer: true
root: "{family}"
head: hidden_by_vocab
config_mark: paddlenlp_version
runtime_settings:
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
  hard_coded: {mlp_bias: false}
  ignores_nested_rope: true
  rope_scalings: [llama3]
  rope_kind_key: rope_type
  scaling_key: rope_scaling_type
launch:
  sharding:
    v1: {sharding: stage1}
    v2: {sharding: stage1, sharding_parallel_config: split_param, amp_master_grad: "True"}
    stage2: {sharding: stage2}
    stage3: {sharding: stage3}
  bucket_size: sharding_comm_buffer_size_MB
  layouts:
    unified: {unified_checkpoint: "True"}
  without_optimizer: {ignore_load_lr_and_optim: "True"}
pipe_class:
  method: "layer:DecoderLayer|MTPLayer"
  block_class: DecoderLayerPipe
  mtp_class: MTPLayerPipe
  after_blocks: [mtp, norm]
  uniform_unless_pp_divides: [blocks]

# The models that PaddleFormers builds from its own layers. Where PaddleFleet builds the usual
# class, these are the classes whose names end in Deprecated.
title: PaddleFormers
package: paddleformers
trainer: true
layout: flex
saves_as_pytorch: true
config_mark: paddleformers_version
runtime_settings:
  - "*_parallel_size"
  - "tensor_parallel_*"
  - "recompute*"
  - "fuse_*"
  - "use_fused_*"
  - "num_empty_layers_add_in_*"
  - "_attn_implementation*"
  - sequence_parallel
  - pp_seg_method
  - fd_fallback
  - moe_expert_fusion
  - "moe_group*"
  - moe_rank
  - moe_world_size
  - using_sonic_moe
  - using_flex_token
  - use_fp8
  - disable_ffn_model_parallel
  - seq_length
  - max_sequence_length
  - dpo_config
arguments:
  mp: tensor_model_parallel_size
  pp: pipeline_model_parallel_size
  vp: virtual_pipeline_model_parallel_size
  sharding: sharding_parallel_size
  ep: expert_model_parallel_size
launch:
  sharding:
    v1: {sharding: stage1, split_param: "False"}
    v2: {sharding: stage1, split_param: "True", amp_master_grad: "True"}
    stage2: {sharding: stage2, split_param: "False"}
    stage3: {sharding: stage3, split_param: "False"}
  bucket_size: sharding_comm_buffer_size_MB
  with_ep: {use_expert_parallel: "True"}
  shards_experts_only_as_v2: true
  switches_needing_mp: [sequence_parallel, fuse_sequence_parallel_allreduce]
  layouts:
    flex: {load_checkpoint_format: flex_checkpoint}
    trainer: {load_checkpoint_format: sharding_io}
    # It looks for unified optimizer state only if it also saves in that format.
    unified: {load_checkpoint_format: unified_checkpoint, save_checkpoint_format: unified_checkpoint}
  without_optimizer: {ignore_load_lr_and_optim: "True"}
pipe_class:
  method: "layer:DecoderLayer|EmptyLayer"
  block_class: DecoderLayerPipe
  after_blocks: [empty, norm, mtp]
  uniform_unless_pp_divides: [blocks, empty]
  method_setting: pp_seg_method
  trailing_empty_layers_key: num_empty_layers_add_in_tail
wraps_in_model_order: true
cannot_split_adapters: true
has_expert_degree: true
builds_experts_by_ep: true
keeps_float32_weights: true
reads_pickled_state: true
loads_unified_by_resuming: true
is_default_for_unknown_models: true
stacking: {flag: fd_fallback, gate_and_up: experts.gate_up_proj, down: experts.down_proj}
model_classes:
  endings:
    [ForCausalLMDeprecated, ForConditionalGenerationDeprecated, ForCausalLM, ForConditionalGeneration]
  rank_setting: tensor_parallel_rank
  gpu_modules:
    paddleformers.transformers.gpt_provider: {GPTModelProvider: {transform_rules: {}}}
    paddleformers.transformers.qwen3_vl.modeling_fleet: {}
    paddleformers.triton_kernels: {}
    paddlefleet_ops: {}
builds:
  names: {lm_head: lm_head}
  pipe_names: {lm_head: lm_head_pipe}
  rope_factor: from_lengths
  hard_coded_with_flag: {fuse_swiglu: {hidden_act: silu}}
  run_settings:
    dtype: float32
    use_cache: false
    return_dict: true
    _attn_implementation: eager
    fuse_rms_norm: false
    fuse_linear: false
    apply_rope_fusion: false
    use_fused_head_and_loss_fn: false
    use_fused_linear_cross_entropy: false
    use_filtered_label_loss: false
    recompute_granularity: null
    tensor_parallel_output: false
    sequence_parallel: false
    pipeline_model_parallel_size: 1
    virtual_pipeline_model_parallel_size: 1
    expert_model_parallel_size: 1
    context_parallel_size: 1
    sep_parallel_size: 1
    moe_group: dummy
spellings:
  - packages: [paddleformers]
    marks: &marks [save_checkpoint_format, load_checkpoint_format, convert_from_hf, template, split_param]
    keys:
      mp: [tensor_model_parallel_size]
      pp: [pipeline_model_parallel_size]
      vp: [virtual_pipeline_model_parallel_size]
      sharding: [sharding_parallel_size, sharding_degree]
      dp: [data_parallel_size]
      ep: [expert_model_parallel_size]
      cp: [context_parallel_size]
      sep: [sep_parallel_size]
      expert_mp: [expert_tensor_model_parallel_size]
      stage: [sharding]
      bucket_mb: [sharding_comm_buffer_size_MB]
      micro_batch_size: [per_device_train_batch_size]
      eval_batch_size: [per_device_eval_batch_size]
      accumulation_steps: [gradient_accumulation_steps]
      model_path: [model_name_or_path]
      resume: [resume_from_checkpoint]
      output: [output_dir]
    defaults:
      sharding: stage1
      split_param: "true"
      amp_master_grad: "true"
      partial_send_recv: "true"
      per_device_train_batch_size: 8
      per_device_eval_batch_size: 8
      load_checkpoint_format: flex_checkpoint
      fp16_opt_level: O1
    cut_method_key: pp_seg_method
    empty_layers_keys: &empty_layers [num_empty_layers_add_in_head, num_empty_layers_add_in_tail]
    other_keys: [moe_sharding_parallel_size, cp_sharding_degree]
    sharding_kinds:
      # Some versions of Python pickle the name of an option, such as SHARD_OP, and not its value.
      - {answer: v2, when: {sharding: [stage1, shard_op, "true"], split_param: "true"}}
      - {answer: v1, when: {sharding: [stage1, shard_op, "true"]}}
      - {answer: stage2, when: {sharding: [stage2, shard_grad_op]}}
      - {answer: stage3, when: {sharding: [stage3, full_shard]}}
    layouts: &layouts
      - {answer: flex, when: {load_checkpoint_format: flex_checkpoint}}
      - {answer: unified, when: {load_checkpoint_format: unified_checkpoint}}
      - {answer: trainer, when: {load_checkpoint_format: sharding_io}}
      - {answer: unified, when: {unified_checkpoint: "true"}}
      - {answer: trainer}
    dtypes: &dtypes
      - {answer: float32, when: {fp16_opt_level: [O0, O1]}}
      - {answer: float32, when: {compute_type: float32}}
      - {answer: float16, when: {compute_type: fp16}}
      - {answer: float16, when: {fp16: "true"}}
      - {answer: bfloat16, when: {bf16: "true"}}
      - {answer: bfloat16}  # This is the default of compute_type.
    spreads_weights: {load_sharded_model: "true"}
    deals_experts_over_dp: {use_expert_parallel: "true"}
    sequence_parallel: {sequence_parallel: "true"}
    trains_lora: [{fine_tuning: lora}]
    unwritten_rank_files:
      - {stage1_tensor_fusion: "true"}
      - {stage1_overlap: "true", split_param: "true"}
      - {pp_sharding_comm_overlap: "true", split_param: "true"}
      - {use_dualpipev: "true"}
      - {moe_group: [mp, tp, model]}
    unsupported: [{enable_auto_parallel: "true"}]
    holds_at_one:
      dp:
        - {tensorwise_offload_optimizer: "true"}
        - {dp_comm_overlap: "true"}
        - {pp_sharding_comm_overlap: "true"}
        - {pipeline_parallel_config: [enable_dp_comm_overlap, enable_sharding_comm_overlap]}
        - {optim: muon}
      mp:
        - {optim: adamw_mini}
        - &only_dp
          data_parallel_config: [enable_allreduce_avg_in_gradinent_scale, gradient_sync_after_accumulate]
      pp:
        - *only_dp
        - {eval_with_do_generation: "true", do_eval: "true"}
        - {eval_with_do_generation: "true", evaluation_strategy: [steps, epoch]}
      sharding: [*only_dp]
    switch_rules:
      - {degree: pp, when: {stage: [DPO, VL-DPO]}, needs: {clear_every_step_cache: true}}
      - degree: pp
        when: {stage: [DPO, VL-DPO], sequence_parallel: "true"}
        needs: {partial_send_recv: false}
      - {degree: sharding, when: {optim: muon}, needs: {split_param: true}}
    needs_hybrid: [{optim: muon}]
    architectures_without_plain_dp: [Qwen2Moe, DeepseekV2, DeepseekV3]
    evaluates: [{do_eval: "true"}, {evaluation_strategy: [steps, epoch]}]
    shards_over_remaining_ranks: true
  # Before release 1.0, it spelled its degrees as PaddleNLP does.
  - extends: paddlenlp
    packages: [paddleformers]
    marks: *marks
    cut_method_key: pp_seg_method
    empty_layers_keys: *empty_layers
    layouts: *layouts
    dtypes: *dtypes

# Qwen3-VL. PaddleFormers' own class holds the whole vision tower on every rank. PaddleFleet builds
# the tower's blocks from the layers of its language models, and so renames and splits them.
name: qwen3_vl
extends: decoder
model_types: [qwen3_vl]
edits_as_in_0_2_0: true
signature: [deepstack_merger_list, language_model.layers.*.mlp.down_proj]

tensors:
  - {match: visual.pos_embed, split: replicated, name: embedding}
  - {match: visual.deepstack_merger_list.*.norm, split: replicated, name: layer_norm}
  - match: [visual.deepstack_merger_list.*.linear_fc1, visual.deepstack_merger_list.*.linear_fc2]
    split: replicated
  - {match: visual.patch_embed.proj, split: replicated, name: conv3d}
  - {match: [visual.blocks.*.norm1, visual.blocks.*.norm2], split: replicated, name: layer_norm}
  - {match: [visual.blocks.*.attn.qkv, visual.blocks.*.attn.proj], split: replicated}
  - {match: [visual.blocks.*.mlp.linear_fc1, visual.blocks.*.mlp.linear_fc2], split: replicated}
  - {match: visual.merger.norm, split: replicated, name: layer_norm}
  - {match: [visual.merger.linear_fc1, visual.merger.linear_fc2], split: replicated}
  - {match: [self_attn.q_norm, self_attn.k_norm], split: replicated, name: create_parameter}
  - match: self_attn.qkv_proj
    split: column
    heads: kv
    fused: by_kv_group
    parts: [q_proj, k_proj, v_proj]
  - {match: self_attn.o_proj, split: row}
  - {match: mlp.up_gate_proj, split: column, fused: gate_then_up, parts: [gate_proj, up_proj]}
  - {match: mlp.down_proj, split: row}
  - match: [input_layernorm, post_attention_layernorm, norm]
    split: replicated
    name: create_parameter

pipeline:
  - {model: model.visual, entry: visual}
  - {model: model.language_model.embed_tokens, entry: embed_tokens}
  - {model: model.language_model.layers, blocks: true}
  - {model: model.language_model.norm}
  - {model: lm_head, entry: lm_head}
tied: {table: model.language_model.embed_tokens.weight}

libraries:
  paddleformers: {fused: [qkv_proj, up_gate_proj], has_no_pipe_class: true}
  paddlefleet:
    has_no_pipe_class: true
    keys:
      lm_head: model.language_model.lm_head
      language_model.embed_tokens: language_model.embedding.embed_tokens
      visual.blocks.*.norm1: visual.blocks.*.input_layernorm
      visual.blocks.*.norm2: visual.blocks.*.post_attention_layernorm
      visual.blocks.*.attn.qkv: visual.blocks.*.self_attn.qkv_proj
      visual.blocks.*.attn.proj: visual.blocks.*.self_attn.o_proj
      visual.blocks.*.mlp.linear_fc1: visual.blocks.*.mlp.up_gate_proj
      visual.blocks.*.mlp.linear_fc2: visual.blocks.*.mlp.down_proj
      visual.blocks: visual.decoder.layers
      visual.merger: visual.decoder.merger
      visual.deepstack_merger_list: visual.decoder.deepstack_merger_list
      visual: vision_model
    rearranged:
      - {plain: visual.blocks.*.attn.qkv, grid: [1, 3, vision_config.num_heads]}
    tensors:
      - {match: visual.blocks.*.attn.qkv, split: column, head_count: vision_config.num_heads}
      - {match: visual.blocks.*.mlp.linear_fc1, split: column}
      - {match: [visual.blocks.*.attn.proj, visual.blocks.*.mlp.linear_fc2], split: row}
    saves_transposed:
      [qkv_proj, o_proj, up_gate_proj, down_proj, linear_fc1, linear_fc2]

huggingface:
  model_type: qwen3_vl
  architecture: Qwen3VLForConditionalGeneration
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj,
     attn.qkv, attn.proj, linear_fc1, linear_fc2]
  hard_coded: {mlp_bias: false}

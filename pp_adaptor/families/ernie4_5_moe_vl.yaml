# ERNIE 4.5 VL, as it is published with its own code. Each list of experts has those for text and
# then those for images, and the tensor ranks deal them out whole.
name: ernie4_5_moe_vl
extends: decoder
model_types: [ernie4_5_moe_vl]
edits_as_in_0_2_0: true
signature: [resampler_model.spatial_linear, vision_model.blocks]

tensors:
  - {match: [vision_model.patch_embed.proj, blocks.*.attn.qkv, blocks.*.attn.proj], split: replicated}
  - {match: [blocks.*.mlp.fc1, blocks.*.mlp.fc2], split: replicated}
  - {match: [blocks.*.norm1, blocks.*.norm2, vision_model.ln], split: replicated, name: layer_norm}
  - {match: self_attn.q_proj, split: column, heads: query}
  - {match: [self_attn.k_proj, self_attn.v_proj], split: column, heads: kv}
  - {match: self_attn.o_proj, split: row}
  - {match: [mlp.up_proj, mlp.gate_proj], split: column}
  - {match: mlp.down_proj, split: row}
  - {match: [experts.*.up_proj, experts.*.gate_proj, experts.*.down_proj], split: replicated}
  - match: [mlp.gate, mlp.gate.weight_1, moe_statics.e_score_correction_bias]
    split: replicated
    float32: true
    name: &unnamed ""
  - {match: [shared_experts.up_proj, shared_experts.gate_proj], split: column}
  - {match: shared_experts.down_proj, split: row}
  - {match: [input_layernorm, post_attention_layernorm, norm], split: replicated, name: create_parameter}
  - {match: spatial_linear.0, split: row, name: *unnamed}
  - match: [spatial_linear.*, temporal_linear.*, resampler_model.mlp, resampler_model.after_norm]
    split: replicated
    name: *unnamed
  - {match: lm_head, split: column, vocabulary: true, name: *unnamed}

pipeline:
  - {model: vision_model, entry: vision_model}
  - {model: model.resampler_model, entry: resampler_model}
  - {model: model.embed_tokens, entry: embed_tokens}
  - {model: model.layers, blocks: true}
  - {model: model.norm}
  - {model: lm_head, entry: lm_head}

libraries:
  paddleformers: {}

huggingface:
  model_type: ernie4_5_moe_vl
  architecture: Ernie4_5_VLMoeForConditionalGeneration
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj,
     patch_embed.proj, attn.qkv, attn.proj, mlp.fc1, mlp.fc2,
     spatial_linear, temporal_linear, resampler_model.mlp]
  remote_code: true
  config:
    - {key: use_rmsnorm, default: true}  # This chooses the norm, and not just its kernel.

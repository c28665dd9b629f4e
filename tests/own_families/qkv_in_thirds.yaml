name: qkv_in_thirds
extends: gpt
tensors:
  - {match: self_attn.qkv_proj, split: column, fused: thirds}

name: swiglu
extends: mlp
tensors:
  - {match: linear1, split: column, fused: gate_then_up}

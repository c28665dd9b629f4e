# ERNIE of PaddleFleetX. Its pipeline has a final norm that the unpipelined model lacks,
# so the keys of one cannot be turned into those of the other.
name: ernie
model_types: [ernie]
signature: [self_attn.out_proj, linear1, self_attn.q_proj, token_type_embeddings | decoder_weight]

tensors:
  - {match: word_embeddings, split: vocab, name: embedding}
  - match: [position_embeddings, token_type_embeddings, task_type_embeddings]
    split: replicated
    name: embedding
  - {match: [self_attn.q_proj, self_attn.k_proj, self_attn.v_proj], split: column, heads: query}
  - {match: self_attn.out_proj, split: row}
  - {match: [norm1, norm2], split: replicated, name: layer_norm}
  - {match: linear1, split: column}
  - {match: linear2, split: row}
  - {match: dense, split: replicated}
  - match: [decoder_weight, decoder_bias]
    split: replicated
    vocabulary: true
    name: ernie_lm_prediction_head
  - {match: predictions.transform, split: replicated}
  - {match: [layer_norm, norm], split: replicated, name: layer_norm}
  - {match: seq_relationship, split: replicated}
libraries:
  paddlefleetx: {}

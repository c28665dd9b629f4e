# Blocks of a column linear1 and a row linear2, alone or as experts.
name: mlp
signature: [linear1, linear2]

tensors:
  - {match: [embed_tokens, word_embeddings], split: vocab, name: embedding}
  - {match: position_embeddings, split: replicated, name: embedding}
  - {match: gate, split: replicated, float32: true}
  - {match: [linear1], split: column}
  - {match: [linear2], split: row}
  - {match: experts.*.linear1, split: column}
  - {match: experts.*.linear2, split: row}
  - {match: [norm1, norm2, norm], split: replicated, name: layer_norm}
  - {match: lm_head, split: column, vocabulary: true}

# What most language models have around their blocks. Other families extend this one.
name: decoder

tensors:
  - {match: embed_tokens, split: vocab, name: embedding}
  - {match: lm_head, split: vocab}

pipeline:
  - {model: model.embed_tokens, entry: embed_tokens}
  - {model: model.layers, blocks: true}
  - {model: model.norm}
  - {model: lm_head, entry: lm_head}
tied: {table: model.embed_tokens.weight}

libraries:
  paddleformers: {}

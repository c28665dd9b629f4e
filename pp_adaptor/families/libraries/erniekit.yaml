# ERNIEKit has ERNIE 4.5's model types, and an early PaddleFormers' Trainer.
title: ERNIEKit
package: ernie
trainer: true
root: ernie
head: hidden_by_vocab
config_mark: paddleformers_version
own_settings: ["use_recompute*", "use_sparse_*", use_rmsnorm, refined_recompute]
arguments:
  mp: tensor_parallel_degree
  pp: pipeline_parallel_degree
  vp: virtual_pp_degree
  sharding: sharding_parallel_degree

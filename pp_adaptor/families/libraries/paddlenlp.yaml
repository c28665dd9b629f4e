title: PaddleNLP
trainer: true
root: "{family}"
head: hidden_by_vocab
config_mark: paddlenlp_version
arguments:
  mp: tensor_parallel_degree
  pp: pipeline_parallel_degree
  vp: virtual_pp_degree
  sharding: sharding_parallel_degree

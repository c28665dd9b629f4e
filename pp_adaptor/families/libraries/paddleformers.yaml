title: PaddleFormers
trainer: true
config_mark: paddleformers_version
arguments:
  mp: tensor_model_parallel_size
  pp: pipeline_model_parallel_size
  vp: virtual_pipeline_model_parallel_size
  sharding: sharding_parallel_size

"""Starts PaddleFormers with the arguments that pp-adapt has printed. formers_job.py calls these."""

import tempfile

from paddle.distributed import fleet
from paddleformers.trainer import TrainingArguments

from tests.peers import formers_models


def parse_arguments(advised):
    """Returns the degrees and the sharding that Paddle ends up with."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, device="cpu", bf16=True, **advised)
    groups = fleet.get_hybrid_communicate_group()
    sharding = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
    ep = 1
    if arguments.expert_model_parallel_size > 1:
        ep = groups.get_expert_parallel_world_size()
    return {
        "degrees": {
            "pp": groups.get_pipe_parallel_world_size(),
            "mp": groups.get_model_parallel_world_size(),
            "sharding": groups.get_sharding_parallel_world_size(),
            "dp": groups.get_data_parallel_world_size(),
            "ep": ep,
        },
        "stages": [option.value for option in arguments.sharding],
        "split_param": sharding.split_param,
        "bucket_mb": sharding.comm_buffer_size_MB,
        "format": arguments.load_checkpoint_format,
    }


def list_stage_keys(config, pp):
    """Returns this rank's keys in the Pipe model, in order, each with its tensor name."""
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = dict(dp_degree=1, mp_degree=1, pp_degree=pp)
    fleet.init(is_collective=True, strategy=strategy)
    model = formers_models.build(config, pipeline_model_parallel_size=pp)
    return [[key, tensor.name] for key, tensor in model.state_dict().items()]

"""What a training job is: its model, its degrees, and how it saves."""

import dataclasses

STEPS_BEFORE = 2
STEPS_AFTER = 3
BATCH = 8


@dataclasses.dataclass(frozen=True)
class Job:
    model: str = "gpt"
    layers: int = 8
    hidden: int = 16
    pp: int = 2
    vp: int = 1
    mp: int = 1
    dp: int = 1
    ep: int = 1  # fleet's expert group; without one, expert_models divide experts over dp
    sharding: int = 1
    sharding_kind: str = "v1"  # v1, v2 (split_param), or with pp = 1: stage2, stage3
    sort_parameters: bool = True  # v1: FLAGS_sharding_sort_parameters
    fusion: str = ""  # v1: the sharding_configs to turn on, such as tensor_fusion,comm_overlap
    bucket_mb: int = 256  # v2: comm_buffer_size_MB
    segment_size: int = 2**20  # stage3 slices only parameters with more elements
    bare_keys: bool = False  # stage2, stage3: no `_layers.`, as in PaddleFleetX at mp = 1
    segment: str = "layer"  # layer, layer:Class, uniform, or boundaries such as 0,2,7
    optimizer: str = "adamw"  # adamw, momentum, sgd, asgd, lamb
    optimized: str = "all"  # what the optimizer is given: all, trainable, or groups
    builds_twice: bool = False  # a reference pipeline is built before the trained one
    schedule: str = "cosine"  # cosine, none
    dtype: str = "float32"  # float32, or bfloat16 with float32 master weights
    micro_batches: int = 8
    # This is fleet, flex, flex_folders (PaddleFormers' three folders), or flex_wrapper (the state
    # dict of fleet's wrapper, and not of the bare model).
    layout: str = "fleet"
    loader: str = "paddle"  # paddle, resume, resume bare, or resume before wrapping
    family: str = ""  # for resume
    save: str = ""
    resume: str = ""

    @property
    def world(self):
        return self.dp * self.pp * self.sharding * self.mp

    @property
    def group_sharded(self):
        return self.sharding > 1 and self.sharding_kind in ("stage2", "stage3")

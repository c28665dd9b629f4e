"""Acts as one rank of a job that loads a checkpoint, and prints how long the load alone took.

    python -m tools.resuming_rank JOB.json CHECKPOINT pp-adapt|paddle

The model has the keys and the shapes that JOB.json lists, and computes nothing. No other rank runs.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

import pp_adaptor.api.resume
from pp_adaptor.conventions.patterns import parse_expert_key
from pp_adaptor.live.runner import stand_in

Shapes = dict[str, list[int]]


class Job(NamedTuple):
    entries: list[tuple[str, Shapes]]
    """Each entry of the pipeline has the prefix of its keys, and the shapes under that prefix."""
    dtype: str = "float32"
    has_optimizer: bool = False
    pp: int = 1
    sharding: int = 1
    ep: int = 1
    expert_count: int = 0
    stage: int = 0
    rank_in_stage: int = 0


class Entry(nn.Layer):
    """An entry has a parameter for each of its keys, but for the experts of other ranks."""

    def __init__(self, job: Job, shapes: Shapes) -> None:
        super().__init__()
        experts_per_rank = job.expert_count // job.ep
        for key, shape in shapes.items():
            expert = parse_expert_key(key)
            if expert and expert.number // experts_per_rank != job.rank_in_stage % job.ep:
                continue
            *path, leaf = key.split(".")
            layer = self._reach_sublayer(path, job.expert_count)
            zeros = nn.initializer.Constant(0)
            layer.add_parameter(leaf, layer.create_parameter(shape, None, job.dtype, False, zeros))

    def _reach_sublayer(self, path: list[str], expert_count: int) -> nn.Layer:
        layer = self
        for name in path:
            if layer._sub_layers.get(name) is None:
                sublayer = nn.LayerList([None] * expert_count) if name == "experts" else nn.Layer()
                layer.add_sublayer(name, sublayer)
            layer = layer._sub_layers[name]
        return layer


class Pipeline(PipelineLayer):
    """Like a library's pipelined model, this has the keys of the model without a pipeline."""

    def __init__(self, job: Job) -> None:
        settings = job._replace(entries=[])  # Paddle logs the arguments of every entry.
        entries = [LayerDesc(Entry, settings, shapes) for _, shapes in job.entries]
        super().__init__(entries, topology=fleet.get_hybrid_communicate_group().topology())
        self.prefixes = [prefix for prefix, _ in job.entries]

    def state_dict(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        tensors = {}
        for key, tensor in super().state_dict(*arguments, **options).items():
            index, _, rest = key.partition(".")
            tensors[self.prefixes[int(index)] + rest] = tensor
        return tensors


def build_model(job: Job) -> nn.Layer:
    if job.pp == 1:
        shapes = {
            prefix + key: shape for prefix, entry in job.entries for key, shape in entry.items()
        }
        return Entry(job, shapes)
    position = stand_in.Position(
        pp=job.pp,
        sharding=job.sharding,
        expert_group_size=job.ep,
        stage=job.stage,
        rank_in_stage=job.rank_in_stage,
    )
    stand_in.disable_collectives()
    stand_in.act_as_rank(position)
    return Pipeline(job)


def main() -> None:
    job_path, checkpoint, loader = sys.argv[1:]
    job = Job(**json.loads(Path(job_path).read_text()))
    model = build_model(job)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters()) if job.has_optimizer else None
    opened_paths = set()

    def note_opened_file(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(".distcp"):
            opened_paths.add(str(arguments[0]))

    sys.addaudithook(note_opened_file)
    started = time.perf_counter()
    if loader == "paddle":
        dist.load_state_dict(model.state_dict(), checkpoint)
    else:
        pp_adaptor.resume(model, optimizer, checkpoint)
    print(json.dumps({"seconds": time.perf_counter() - started, "files": len(opened_paths)}))


if __name__ == "__main__":
    main()

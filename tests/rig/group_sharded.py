"""Sharding stages 2 and 3, which wrap the whole model and have no pipeline schedule."""

import paddle
import paddle.nn.functional as F
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel

LEVELS = {"stage2": "os_g", "stage3": "p_g_os"}


def wrap(job, model, optimizer):
    assert job.pp == 1, "Paddle has no pipeline with sharding stage 2 or 3"
    hcg = fleet.get_hybrid_communicate_group()
    # The head uses the tied table outside its layer, where stage 3 would not gather it.
    model.extra_parameters = [
        layer.embedding_weight for layer in model.sublayers() if hasattr(layer, "embedding_weight")
    ]
    dp_group = hcg.get_data_parallel_group() if job.dp > 1 else None
    model, optimizer, _ = group_sharded_parallel(
        model,
        optimizer,
        LEVELS[job.sharding_kind],
        group=hcg.get_sharding_parallel_group(),
        dp_group=dp_group,
        segment_size=job.segment_size,
    )
    return model, optimizer


def gather(job, model):
    """Makes stage 3's weights whole, as PaddleFleetX does before it saves."""
    if job.group_sharded and job.sharding_kind == "stage3":
        model.get_all_parameters(with_freeze_param=True)


def train_batch(job, model, batch, optimizer, schedule):
    total = paddle.zeros([])
    for ids, labels in zip(*(part.split(job.micro_batches) for part in batch)):
        loss = F.cross_entropy(model(ids), labels) / job.micro_batches
        loss.backward()
        total += loss.detach()
    optimizer.step()
    optimizer.clear_grad()
    if schedule:
        schedule.step()
    return total

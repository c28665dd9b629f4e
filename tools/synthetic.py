"""Writes large checkpoints for the benchmark: noise, or holes where only headers matter."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from pp_adaptor.conventions.sharding import shares
from pp_adaptor.formats.output import OutputFile
from pp_adaptor.formats.paddle_file import NamedArray, state_dict_file
from pp_adaptor.formats.pickle_objects import Instance
from pp_adaptor.formats.pickle_writer import dumps, lay_out
from pp_adaptor.layouts.common.optimizer_file import optimizer_file
from pp_adaptor.model.job import Sharding
from pp_adaptor.model.model import MASTER, WEIGHT, Parameter
from pp_adaptor.model.tensor import InMemory, Tensor

# Small positive numbers, whether they are read as bfloat16 or as float32.
NOISE = np.random.default_rng(0).integers(0x3000, 0x3F00, 1 << 22, "uint16").tobytes()
METADATA = "paddle.distributed.flex_checkpoint.dcp.metadata"


def write(root: Path, file: OutputFile, sparse: bool = False) -> None:
    (root / file.path).parent.mkdir(parents=True, exist_ok=True)
    with open(root / file.path, "wb") as out:
        for part in file.parts:
            if isinstance(part, bytes):
                out.write(part)
            elif sparse:
                out.seek(part.nbytes, 1)
            else:
                for start in range(0, part.nbytes, len(NOISE)):
                    out.write(memoryview(NOISE)[: part.nbytes - start])


@dataclass(frozen=True)
class Gpt:
    """A fleet checkpoint in bfloat16, with master weights and AdamW. As it stands, 5.7 GB."""

    layers: int = 24
    hidden: int = 1024
    vocabulary: int = 50304
    pp: int = 4
    mp: int = 1
    sharding: int = 1

    def write(self, root: Path, sparse: bool = False) -> None:
        scheduler = {"LR_Scheduler": dumps({"last_epoch": 9, "last_lr": 1e-4})}
        meta = lay_out({"epoch": 0, "step": 9, "cuda_rng_state": -1})
        for stage in range(self.pp):
            held = [_trained(*described) for described in self._stage(stage)]
            weights = {f"_layers.{p.key}": NamedArray(p.name, p.first) for p in held}
            dealt = list(zip(held, shares(held, self.sharding, Sharding())))
            for mp, rank in product(range(self.mp), range(self.sharding)):
                folder = f"mp_{mp:02d}_sharding_{rank:02d}_pp_{stage:02d}/"
                own = [p for p, share in dealt if rank in share]
                state = [(p.name, {role: v[0] for role, v in p.state.items()}) for p in own]
                write(root, state_dict_file(folder + "model.pdparams", weights), sparse)
                write(root, optimizer_file(folder + "model_state.pdopt", state, scheduler), sparse)
                write(root, OutputFile(folder + "meta_state.pdopt", meta))

    def _stage(self, stage: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        h, part, count = self.hidden, self.hidden // self.mp, self.layers // self.pp
        if stage in (0, self.pp - 1):
            rows = self.vocabulary // self.mp
            yield "shared_layers.embed.word_embeddings.weight", "embedding_0.w_0", (rows, h)
            yield "shared_layers.embed.position_embeddings.weight", "embedding_1.w_0", (1024, h)
        linears = {
            "self_attn.qkv_proj": (h, 3 * part),
            "self_attn.out_proj": (part, h),
            "linear1": (h, 4 * part),
            "linear2": (4 * part, h),
        }
        for block in range(count):
            index = 1 + stage * count + block
            for n, (key, shape) in enumerate(linears.items()):
                yield from _sublayer(f"{index}.{key}", f"linear_{4 * block + n}", shape)
            for n in range(2):
                yield from _sublayer(f"{index}.norm{n + 1}", f"layer_norm_{2 * block + n}", (h,))
        if stage == self.pp - 1:
            yield from _sublayer(f"{self.layers + 1}.norm", f"layer_norm_{2 * count}", (h,))


def _sublayer(
    key: str, name: str, shape: tuple[int, ...]
) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(f"{key}.weight", f"{name}.w_0", shape), (f"{key}.bias", f"{name}.b_0", shape[-1:])]


def _trained(key: str, name: str, shape: tuple[int, ...]) -> Parameter:
    state: dict[str, tuple[Tensor, ...]] = {WEIGHT: (Tensor("bfloat16", shape),)}
    state |= dict.fromkeys((MASTER, "moment1_0", "moment2_0"), (Tensor("float32", shape),))
    for number, beta in enumerate((0.9, 0.999), 1):
        power = InMemory(np.float32(beta**10).tobytes())
        state[f"beta{number}_pow_acc_0"] = (Tensor.stored(power, 0, "float32", (1,)),)
    return Parameter(key, name, state)


def write_replicated_flex(root: Path, keys: int, replicas: int) -> None:
    """Every rank holds every small tensor, as save_replicas=True has it."""
    tensors = {
        f"layers.{n}.weight": NamedArray(f"linear_{n}.w_0", Tensor("float32", (4,)))
        for n in range(keys)
    }
    place = {"global_offset": (0,), "local_shape": (4,), "is_flattened": False}
    box = Instance(
        METADATA, "LocalTensorMetadata", place | {"dtype": "float32", "global_shape": (4,)}
    )
    storage = {}
    for rank in range(replicas):
        write(root, state_dict_file(f"{rank}_0.distcp", tensors))
        for key in tensors:
            index = place | {"tensor_key": key, "flattened_range": None, "replica_id": rank}
            storage[Instance(METADATA, "LocalTensorIndex", index)] = f"{rank}_0.distcp"
    fields = {"state_dict_metadata": {key: [box] for key in tensors}, "storage_metadata": storage}
    write(root, OutputFile("0.metadata", lay_out(Instance(METADATA, "Metadata", fields))))

"""Flex files of every version and shape of box, sound and damaged."""

import dataclasses
import pickle
import shutil
import sys
import types
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.flex_checkpoint.dcp import metadata as paddle_3_3

from pp_adaptor import InputError, adapt, peek, verify
from tests.rig import flex, wire
from tests.support import SAMPLES, run

OLD_MODULE = "paddle.distributed.checkpoint.metadata"
W = np.arange(35, dtype="float32").reshape(5, 7)


@dataclasses.dataclass
class Part:
    """What one rank saves of a tensor: a box of `whole`, or a flat range in that box."""

    whole: np.ndarray
    box: tuple = ()
    flat: tuple | None = None
    name: str = ""

    def __post_init__(self):
        slices = [*self.box, *[slice(None)] * (self.whole.ndim - len(self.box))]
        self.offset = tuple(s.start or 0 for s in slices)
        local = self.whole[(*slices, ...)]
        self.shape = local.shape
        self.data = local
        if self.flat:
            self.data = local.ravel()[slice(*self.flat)]
        self.dtype = "bfloat16" if local.dtype == np.uint16 else local.dtype.name


def make_old_classes(version):
    """Returns the dataclasses of Paddle 2.6 or 3.0, in a module of their name."""
    module = types.ModuleType(OLD_MODULE)
    fields_by_class = {
        "Metadata": ["state_dict_metadata", "storage_metadata"],
        "LocalTensorMetadata": ["global_offset", "local_shape"],
        "LocalTensorIndex": ["tensor_key", "global_offset"],
    }
    if version == "3.0":
        fields_by_class["Metadata"].append("flat_mapping")
        fields_by_class["LocalTensorMetadata"].append("dtype")
    for name, fields in fields_by_class.items():
        dataclass_type = dataclasses.make_dataclass(name, fields, frozen=name == "LocalTensorIndex")
        dataclass_type.__module__ = OLD_MODULE
        setattr(module, name, dataclass_type)
    return module


def make_instance(kind, **values):
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind)})


def save(folder, ranks, version="3.3", list_replicas=False):
    """Writes a flex checkpoint. `ranks` has a dict of Parts for each rank."""
    module = paddle_3_3 if version == "3.3" else make_old_classes(version)
    boxes = {}
    storage = {}
    for rank, parts in enumerate(ranks):
        state = {}
        replica_id = rank if list_replicas else None
        for key, part in parts.items():
            state[key] = paddle.to_tensor(part.data)
            state[key].name = part.name or state[key].name
            flat_range = tuple(map(np.int64, part.flat)) if part.flat else None
            fields = {
                "tensor_key": key,
                "global_offset": part.offset,
                "local_shape": part.shape,
                "global_shape": part.whole.shape,
                "dtype": part.dtype,
                "is_flattened": part.flat is not None,
                "flattened_range": flat_range,
                "replica_id": replica_id,
            }
            boxes.setdefault(key, []).append(make_instance(module.LocalTensorMetadata, **fields))
            storage.setdefault(make_instance(module.LocalTensorIndex, **fields), f"{rank}_0.distcp")
        paddle.save(state, str(folder / f"{rank}_0.distcp"))
    metadata = make_instance(
        module.Metadata,
        state_dict_metadata=boxes,
        storage_metadata=storage,
        flat_mapping={key: (key,) for key in boxes},
    )
    with mock.patch.dict(sys.modules, {module.__name__: module}):
        (folder / "0.metadata").write_bytes(pickle.dumps(metadata, protocol=4))
    return folder


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


def assert_gathers(source, target, expected, **options):
    report = adapt(source, target, dst_world_size=1, **options)
    loaded = flex.load_whole(target)
    np.testing.assert_equal(loaded, expected)
    assert [a.dtype for a in loaded.values()] == [expected[key].dtype for key in loaded]
    assert verify(source, target, **{k: v for k, v in options.items() if k == "family"})
    return report


def put_on_own_ranks(*parts):
    return [{"w": part} for part in parts]


@pytest.mark.parametrize("version", ["2.6", "3.0", "3.3"])
def test_each_version_of_metadata_is_read(version, source, target):
    whole = {"w": W, "half": np.arange(6, dtype="uint16") + 0x3F80, "scalar": np.array(2.5, "f4")}
    ranks = [
        {
            "w": Part(W, np.s_[rows, columns]),
            "half": Part(whole["half"], np.s_[rows,]),
            "scalar": Part(whole["scalar"]),
        }
        for rows in np.s_[:2, 2:]
        for columns in np.s_[:3, 3:]
    ]
    assert_gathers(save(source, ranks, version), target, whole)


def test_safetensors_data_becomes_distcp(source, target):
    arrays = {"w": W, "b": np.arange(7, dtype="float16")}

    def save_natively():
        state = {key: paddle.to_tensor(array) for key, array in arrays.items()}
        dist.save_state_dict(state, str(source), safetensors=True)

    wire.run_ranks(1, save_natively)
    assert list(source.glob("*.safetensors"))
    assert not list(source.glob("*.distcp"))
    assert_gathers(source, target, arrays)
    assert not list(target.glob("*.safetensors"))


TILINGS = {
    "uneven rows": [Part(W, np.s_[a:b,]) for a, b in [(0, 2), (2, 4), (4, 5), (5, 5)]],
    "flat ranges": [Part(W, flat=r) for r in [(0, 3), (3, 30), (30, 35)]],
    "flat ranges in boxes": [
        *(Part(W, np.s_[:, :3], r) for r in [(0, 4), (4, 15)]),
        *(Part(W, np.s_[:, 3:], r) for r in [(0, 13), (13, 20)]),
    ],
    "boxes that overlap": [Part(W, np.s_[:4,]), Part(W, np.s_[2:,]), Part(W, np.s_[1:3, 2:5])],
    "ranges that overlap": [Part(W, flat=r) for r in [(0, 20), (9, 35)]],
    "replicas": [Part(W), Part(W), Part(W)],
}


@pytest.mark.parametrize("parts", TILINGS.values(), ids=TILINGS)
def test_any_tiling_is_gathered(parts, source, target):
    assert_gathers(save(source, put_on_own_ranks(*parts), list_replicas=True), target, {"w": W})


OTHER = W + (W == 17)
FAULTS = {
    "a gap": ([Part(W, np.s_[:2,]), Part(W, np.s_[3:,])], "w has a gap.* 28 of its 35"),
    "a gap at the end": ([Part(W, np.s_[:4,])], "w has a gap"),
    "a gap between ranges": ([Part(W, flat=(0, 9)), Part(W, flat=(10, 35))], "w has a gap"),
    "a gap as large as an overlap": ([Part(W, np.s_[:3,]), Part(W, np.s_[2:4,])], "w has a gap"),
    "boxes that disagree": ([Part(W, np.s_[:3,]), Part(OTHER, np.s_[2:,])], "w: .*disagree"),
    "ranges that disagree": (
        [Part(W, flat=(0, 18)), Part(OTHER, flat=(17, 35))],
        "w: .*disagree",
    ),
    "replicas that disagree": ([Part(W), Part(OTHER)], "w: .*disagree"),
    "two shapes": ([Part(W), Part(W[:4])], "disagree on w"),
    "two types": ([Part(W), Part(W.astype("float16"))], "disagree on w"),
}


@pytest.mark.parametrize("list_replicas", [False, True])
@pytest.mark.parametrize(("parts", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_names_the_tensor(parts, message, list_replicas, source, target):
    save(source, put_on_own_ranks(*parts), list_replicas=list_replicas)
    with pytest.raises(InputError, match=message):
        adapt(source, target, dst_world_size=1)
    assert not target.exists()
    assert not verify(source)


def test_the_first_of_disagreeing_replicas_can_be_chosen(source, target):
    save(source, put_on_own_ranks(Part(W), Part(OTHER)), list_replicas=True)
    assert_gathers(source, target, {"w": W}, replicas="first")


def test_a_last_box_that_old_metadata_stores_nowhere_is_a_gap(source, target):
    save(source, put_on_own_ranks(Part(W, np.s_[:3,]), Part(W, np.s_[3:,])), "3.0")
    with mock.patch.dict(sys.modules, {OLD_MODULE: make_old_classes("3.0")}):
        metadata = pickle.loads((source / "0.metadata").read_bytes())
        metadata.storage_metadata.popitem()
        (source / "0.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match=r"w has a gap.* 21 of its 35"):
        adapt(source, target)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("mlp_tp2", "mlp_pp2"), ("mlp_pp2", "mlp_tp2"), ("with_replicas", "mlp_pp2")],
)
def test_metadata_of_an_earlier_save_is_refused(earlier, later, sample, target):
    source = sample(f"flex/{later}")
    shutil.copy(SAMPLES / "flex" / earlier / "0.metadata", source)
    done = run("adapt", "--src_path", source, "--dst_path", target)
    assert done.returncode == 2
    assert "0.linear1.weight" in done.stderr
    assert "earlier save" in done.stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "1_0.distcp").unlink(), r"1_0.distcp is missing.*0\.linear2\.bias"),
        (lambda path: (path / "0.metadata").unlink(), "no .metadata file"),
        (lambda path: shutil.copy(path / "0.metadata", path / "1.metadata"), "different saves"),
        (lambda path: shutil.copy(path / "0_0.distcp", path / "0.metadata"), "no flex metadata"),
        (lambda path: (path / "0.metadata").write_bytes(b""), "0.metadata"),
    ],
    ids=["lost data", "lost metadata", "two saves", "another pickle", "empty metadata"],
)
def test_a_damaged_folder_is_refused(damage, message, sample):
    source = sample("flex/mlp_tp2")
    damage(source)
    with pytest.raises(InputError, match=message):
        peek(source)


GATE, UP = np.arange(32, dtype="float32").reshape(2, 2, 8)
FUSED = "llama.layers.0.mlp.gate_up_fused_proj.weight"


def side_by_side(mp):
    """Returns the global tensor of a job in which each rank holds [its gate | its up]."""
    pairs = zip(np.hsplit(GATE, mp), np.hsplit(UP, mp))
    return np.hstack([part for pair in pairs for part in pair])


def fused_ranks(key):
    return [{key: Part(side_by_side(2), np.s_[:, at : at + 8])} for at in (0, 8)]


@pytest.mark.parametrize("mp", [1, 2, 4])
def test_gate_and_up_follow_mp(mp, source, target):
    report = adapt(save(source, fused_ranks(FUSED)), target, dst_mp=mp, family="llama")
    np.testing.assert_equal(flex.load_whole(target), {FUSED: side_by_side(mp)})
    assert not report.notices
    assert verify(source, target, family="llama")


def test_a_gather_warns_when_it_cannot_tell_gate_from_up(source, target):
    save(source, fused_ranks("mystery.weight"))
    report = assert_gathers(source, target, {"mystery.weight": side_by_side(2)})
    assert any("mystery.weight" in line for line in report.assumptions)
    with pytest.raises(InputError, match=r"(?s)no family.*mystery\.weight"):
        adapt(source, target.with_name("mp4"), dst_mp=4)


def test_a_whole_fused_expert_beside_split_tensors_keeps_its_order(source, target):
    expert = "model.layers.1.mlp.experts.0.up_gate_proj.weight"
    dense = "model.layers.0.mlp.up_gate_proj.weight"
    ranks = fused_ranks(dense)
    ranks[0][expert] = Part(side_by_side(1))
    expected = dict.fromkeys([dense, expert], side_by_side(1))
    assert_gathers(save(source, ranks), target, expected, family="ernie4_5_moe")


def test_experts_move_in_the_order_of_their_numbers(source, target):
    keys = [f"0.experts.{number}.linear1.weight" for number in range(12)]
    whole = {key: W + number for number, key in enumerate(keys)}
    adapt(save(source, [{k: Part(whole[k]) for k in sorted(keys)}]), target, dst_dp=3, dst_ep=3)
    keys_by_file = {name: set(boxes) for name, boxes in flex.boxes(target).items()}
    assert keys_by_file == {
        f"{rank}_0.distcp": set(keys[4 * rank : 4 * rank + 4]) for rank in range(3)
    }
    np.testing.assert_equal(flex.load_whole(target), whole)


def test_two_keys_of_one_name_are_not_merged_if_they_differ(source, target):
    parts = {"a.weight": Part(W, name="linear_0.w_0"), "b.weight": Part(OTHER, name="linear_0.w_0")}
    with pytest.raises(InputError, match=r"b\.weight, tied to a\.weight"):
        adapt(save(source, [parts]), target)


@pytest.mark.parametrize("suffix", ["", "_fp32_master_0"])
def test_state_that_is_keyed_by_name_keeps_its_keys(suffix, source, target):
    whole = {
        "model.fc.weight": np.full((5, 7), 0x3F80, "uint16"),
        f"opt.linear_0.w_0{suffix}_moment1_0": W,
        "opt.master_weights.linear_0.w_0": W + 1,
    }
    names = ["linear_0.w_0", f"linear_0.w_0{suffix}_moment1_0", f"linear_0.w_0{suffix}"]
    save(source, [{key: Part(whole[key], name=name) for key, name in zip(whole, names)}])
    report = peek(source)
    assert report.slots == ["moment1_0"]
    assert report.master_weights
    adapt(source, target, dst_world_size=2)
    np.testing.assert_equal(flex.load_whole(target), whole)


def test_state_that_no_name_links_to_a_weight_stays_flex(source, target):
    whole = {"model.fc.weight": W, "opt.linear_0.w_0_moment1_0": W + 1}
    save(source, [{key: Part(array) for key, array in whole.items()}])
    with pytest.raises(InputError, match="whose optimizer state"):
        adapt(source, target, dst_layout="single")
    assert_gathers(source, target, whole)

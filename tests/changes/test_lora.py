"""Merging and exporting a LoRA, against NumPy. tests/peers checks both by logits."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pp_adaptor import InputError, adapt, peek, verify
from pp_adaptor.changes import lora_extraction, lora_merge
from tests import decoders
from tests.editing import arrays
from tests.layouts.trainer_files import convert, edit_json, indexed_tensors, read_json
from tests.support import ROOT, snapshot

RANK = 4
ALPHA = 6
Q = "model.layers.0.self_attn.q_proj"
TENSORS = "adapter_model.safetensors"


def factors(weights, modules=("q_proj", "v_proj", "up_proj", "down_proj")):
    """Maps each of these modules to its A and its B.

    They are multiples of 1/8, so that float32 holds every product exactly, in whatever order.
    """
    keys = [key for key in weights if key.split(".")[-2] in modules]
    pairs = {}
    for seed, key in enumerate(keys):
        rows, columns = weights[key].shape
        a = np.round(8 * decoders.noise(RANK, columns, seed=seed)) / 8
        b = np.round(8 * decoders.noise(rows, RANK, seed=seed)) / 8
        pairs[key.removesuffix(".weight")] = [a, b]
    return pairs


def save_adapter(folder, pairs, **settings):
    folder.mkdir()
    tensors = {}
    for module, pair in pairs.items():
        for letter, factor in zip("AB", pair):
            tensors[f"base_model.model.{module}.lora_{letter}.weight"] = factor
    save_file(tensors, folder / TENSORS, {"format": "pt"})
    config = dict(peft_type="LORA", r=RANK, lora_alpha=ALPHA) | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


class Case:
    """A case is a published base model and a PEFT adapter for it, with a place for the target."""

    def __init__(self, folder, model_type="llama", dtype="float32"):
        self.weights = decoders.published(dtype=dtype)
        self.out = folder / "out"
        self.pairs = factors(self.weights)
        self.base = decoders.save_folder(folder / "base", self.weights, decoders.config(model_type))
        self.adapter = save_adapter(folder / "adapter", self.pairs)

    def merge(self, **flags):
        return adapt(self.base, self.out, merge_lora=self.adapter, **flags)

    def assert_merged(self, folder, scale=ALPHA / RANK, dtype=None):
        tensors = indexed_tensors(folder)
        assert tensors.keys() == self.weights.keys()
        for key, weight in self.weights.items():
            total = weight.astype("float32")
            module = key.removesuffix(".weight")
            if module in self.pairs:
                a, b = self.pairs[module]
                total += np.float32(scale) * (b @ a)
            assert tensors[key].tobytes() == total.astype(dtype or weight.dtype).tobytes(), key


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


class TestMerging:
    @pytest.mark.parametrize("stored", ["float32", "float16", ml_dtypes.bfloat16])
    @pytest.mark.parametrize("asked", [None, "float32", "bfloat16"])
    def test_the_sum_is_rounded_once(self, stored, asked, tmp_path):
        case = Case(tmp_path, dtype=stored)
        convert(case.base, case.out, merge_lora=case.adapter, dtype=asked)
        case.assert_merged(case.out, dtype=asked)

    def test_rslora_divides_by_the_root_of_the_rank(self, case):
        edit_json(case.adapter / "adapter_config.json", use_rslora=True)
        convert(case.base, case.out, merge_lora=case.adapter)
        case.assert_merged(case.out, scale=ALPHA / 2)

    @pytest.mark.parametrize(
        ("model_type", "flags"),
        [
            ("llama", dict(dst_layout="fleet", dst_pp=2, dst_mp=2)),
            ("llama", dict(dst_layout="trainer", dst_pp=2)),
            ("llama", dict(dst_layout="flex", dst_mp=2, dst_library="paddleformers")),
            ("ernie4_5", dict(dst_layout="flex", dst_mp=2, dst_library="paddleformers")),
            ("ernie4_5", dict(dst_layout="unified", dst_library="erniekit")),
        ],
    )
    def test_the_base_may_be_split_and_fused(self, model_type, flags, tmp_path):
        case = Case(tmp_path, model_type)
        job = tmp_path / "job"
        merged = tmp_path / "merged"
        convert(case.base, job, **flags)
        convert(job, case.out, merge_lora=case.adapter, dst_layout="huggingface")
        case.assert_merged(case.out)
        convert(job, merged, merge_lora=case.adapter)
        convert(merged, tmp_path / "later", dst_layout="huggingface")
        case.assert_merged(tmp_path / "later")

    def test_it_is_recorded_and_said_to_be_lossy(self, case):
        report = case.merge()
        assert any("no optimizer state" in text for text in report.losses)
        assert any("added to 8 weights" in text for text in report.losses)
        assert read_json(case.out / "pp-adapt.json")["changes"]["merge_lora"] == str(case.adapter)

    def test_without_a_config_the_flag_gives_the_scale(self, case):
        with pytest.raises(InputError, match="--lora_alpha is 2, but the adapter's config says 6"):
            case.merge(lora_alpha=2)
        (case.adapter / "adapter_config.json").unlink()
        with pytest.raises(InputError, match="Pass --lora_alpha"):
            case.merge()
        convert(case.base, case.out, merge_lora=case.adapter, lora_alpha=2)
        case.assert_merged(case.out, scale=0.5)

    def test_another_adapter_makes_another_target(self, case):
        case.merge()
        assert case.merge().status == "unchanged"
        edit_json(case.adapter / "adapter_config.json", lora_alpha=1)
        assert case.merge(overwrite=True).status == "written"
        case.assert_merged(case.out, scale=1 / RANK)


class TestRefusals:
    @pytest.mark.parametrize(
        ("settings", "cause"),
        [
            ({"use_dora": True}, "use_dora and its lora_magnitude_vector disagree"),
            ({"trainable_token_indices": [1]}, "has no such rows"),
            ({"target_parameters": "down_proj"}, "no list of names"),
            ({"lora_bias": True}, "lora_bias, an unsupported variant"),
            ({"init_lora_weights": "pissa"}, "pissa"),
            ({"peft_type": "LOHA"}, "LOHA"),
            ({"r": 5}, "has the rank 4, but the adapter's config says 5"),
            ({"lora_alpha": "6"}, "expected a number"),
        ],
    )
    def test_a_config_that_is_not_computed(self, settings, cause, case):
        edit_json(case.adapter / "adapter_config.json", **settings)
        with pytest.raises(InputError, match=cause):
            case.merge()
        assert not case.out.exists()

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            (lambda a, b: {Q.replace(".0.", ".7."): (a, b)}, "which the source lacks"),
            (lambda a, b: {Q: (a, b[:-8])}, "but the source has"),
            (lambda a, b: {Q: (a,)}, "not its other half"),
            (lambda a, b: {Q: (a, b[:, :3].copy())}, "cannot be multiplied"),
        ],
    )
    def test_a_tensor_that_fits_nothing(self, change, cause, case):
        shutil.rmtree(case.adapter)
        save_adapter(case.adapter, case.pairs | change(*case.pairs[Q]))
        with pytest.raises(InputError, match=cause):
            case.merge()

    def test_an_adapter_is_no_base(self, case):
        with pytest.raises(InputError, match="base model"):
            adapt(case.adapter, case.out, merge_lora=case.adapter, dst_layout="huggingface")
        with pytest.raises(InputError, match="no lora_A or lora_B"):
            adapt(case.base, case.out, merge_lora=case.base)

    @pytest.mark.parametrize("place", ["", "inside"])
    def test_the_adapter_is_never_touched(self, place, case):
        before = snapshot(case.adapter)
        with pytest.raises(InputError):
            adapt(case.base, case.adapter / place, merge_lora=case.adapter, overwrite=True)
        assert snapshot(case.adapter) == before


class TestVerify:
    def test_an_adapter_elsewhere_must_be_named(self, case, tmp_path):
        case.merge()
        moved = case.adapter.rename(tmp_path / "moved")
        with pytest.raises(InputError, match="Pass that adapter as --merge_lora"):
            verify(case.base, case.out)
        report = verify(case.base, case.out, merge_lora=moved)
        assert report.ok
        assert not report.is_exact

    @pytest.mark.parametrize(
        ("owner", "name", "bug"),
        [
            (
                lora_extraction,
                "Update",
                lambda made: lambda a, b, scale, **_: made(a, b, 1.001 * scale),
            ),
            (
                lora_merge,
                "LowRankSum",
                lambda made: lambda w, a, b, s: made(w, a.slice(1, 0, 3), b.slice(0, 0, 3), s),
            ),
            (lora_merge._Merger, "_add_update", lambda _: lambda self, key, tensor: tensor),
        ],
        ids=["a scale that is slightly off", "a rank left out", "nothing added"],
    )
    def test_it_has_its_own_arithmetic(self, owner, name, bug, case, monkeypatch):
        monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
        case.merge()
        assert len(verify(case.base, case.out).differences) == len(case.pairs)


class TestPeft:
    def test_a_trainers_adapter_is_the_same_at_any_degrees(self, tmp_path):
        source = ROOT / "tests/trainer_saves/llama-lora-tp2"
        convert(source, tmp_path / "peft", dst_layout="peft")
        tensors = load_file(tmp_path / "peft" / TENSORS)
        saved = arrays(source / "lora_model_state.pdparams")
        for key in (key for key in saved if "o_proj" in key):
            peft_key = f"base_model.model.{key.replace('llama.', 'model.')}.weight"
            np.testing.assert_array_equal(tensors[peft_key], saved[key].T)
        assert any("o_proj" in key for key in saved)
        convert(source, tmp_path / "pp2", dst_mp=1, dst_pp=2)
        convert(tmp_path / "pp2", tmp_path / "again", dst_layout="peft")
        assert snapshot(tmp_path / "again")[TENSORS] == snapshot(tmp_path / "peft")[TENSORS]

    def test_fusing_and_taking_apart_keep_what_is_added(self, tmp_path):
        case = Case(tmp_path, "ernie4_5")
        fused = tmp_path / "fused"
        adapt(case.adapter, fused, dst_layout="unified", config=case.base)
        assert verify(case.adapter, fused, config=case.base).ok
        assert any("qkv_proj" in tensor.key for tensor in peek(fused, tensors=True).tensors)
        convert(fused, tmp_path / "apart", dst_layout="peft")
        for number, adapter in enumerate((fused, tmp_path / "apart")):
            convert(case.base, tmp_path / f"merged{number}", merge_lora=adapter)
            case.assert_merged(tmp_path / f"merged{number}")

    def test_a_whole_model_is_no_adapter(self, case):
        with pytest.raises(InputError, match="holds a LoRA, and this model has none"):
            adapt(case.base, case.out, dst_layout="peft")


class TestASaveThatHoldsItsBase:
    """Without optimizer state, nothing shows that its norm was trained too."""

    @pytest.fixture
    def save(self, case, tmp_path):
        case.weights["model.norm.weight"] = np.full(decoders.HIDDEN, 2, "float32")
        weights = {}
        for key, weight in case.weights.items():
            if weight.ndim == 2 and "embed" not in key:
                weight = weight.T
            weights[key.replace("model.", "llama.")] = weight
        for module, (a, b) in case.pairs.items():
            paddle_module = module.replace("model.", "llama.")
            weights[f"{paddle_module}.lora_A"] = a.T
            weights[f"{paddle_module}.lora_B"] = b.T
        folder = decoders.save_folder(tmp_path / "save", weights, decoders.config(), "np")
        (folder / "lora_config.json").write_text(json.dumps(dict(r=RANK, lora_alpha=ALPHA)))
        return folder

    def test_it_is_doubted_as_the_adapter_of_another_base(self, case, save):
        for flags in (
            dict(src_path=case.base, merge_lora=save),
            dict(src_path=save, dst_layout="peft"),
        ):
            with pytest.raises(InputError, match="trained only the LoRA"):
                adapt(dst_path=case.out, strict=True, **flags)

    def test_it_is_refused_if_its_config_names_other_weights(self, case, save):
        edit_json(save / "lora_config.json", trainable_modules=["norm"])
        with pytest.raises(InputError, match="no optimizer state shows which"):
            adapt(case.base, case.out, merge_lora=save)

    def test_merged_with_itself_it_keeps_every_weight(self, case, save):
        convert(save, case.out, merge_lora=save, dst_layout="huggingface", strict=True)
        case.assert_merged(case.out)


def test_a_swapped_base_and_adapter_are_said_to_be(case):
    with pytest.raises(InputError, match="Pass the base model as the source"):
        adapt(case.adapter, case.out, merge_lora=case.base)

"""A live model gets the form that its own keys and shapes show, whichever library saved it."""

import warnings

import pytest
from paddle.distributed import fleet

from pp_adaptor import InputError, adapt, resume
from tests import decoders, own_decoder
from tests.decoders import HIDDEN, VOCABULARY
from tests.layouts.trainer_files import assert_same_arrays
from tests.own_decoder import Decoder

PUBLISHED = decoders.published()


@pytest.fixture(autouse=True)
def without_fleet(monkeypatch):
    monkeypatch.setattr(fleet.fleet, "_hcg", None, raising=False)


def save_published(folder, model_type="llama"):
    return decoders.save_folder(folder, PUBLISHED, decoders.config(model_type))


def resume_and_list_warnings(model, path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resume(model, None, path, **options)
    return [str(warning.message) for warning in caught if "pp-adapt" in str(warning.message)]


def weights_of(model):
    return {key: tensor.numpy() for key, tensor in model.state_dict().items()}


def test_erniekits_qkv_is_regrouped_for_a_model_with_paddleformers_keys(tmp_path):
    in_erniekit = decoders.fused(PUBLISHED, decoders.side_by_side, root="ernie")
    source = decoders.save_folder(tmp_path / "s", in_erniekit, decoders.config("ernie4_5"), "np")
    model = Decoder(fuses_qkv=True, gate_and_up="up_gate_proj")
    assert resume_and_list_warnings(model, source, family="ernie4_5") == []
    assert_same_arrays(weights_of(model), decoders.fused(PUBLISHED, decoders.by_kv_group))


@pytest.mark.parametrize("library", ["transformers", "paddlenlp"])
@pytest.mark.parametrize("head_shape", [(VOCABULARY, HIDDEN), (HIDDEN, VOCABULARY)])
def test_the_head_lies_as_the_models_own_does(library, head_shape, tmp_path):
    source = save_published(tmp_path / "transformers")
    if library != "transformers":
        adapt(source, tmp_path / library, dst_layout="trainer", dst_library=library)
    model = Decoder(head_shape=head_shape)
    assert resume_and_list_warnings(model, tmp_path / library) == []
    expected = dict(PUBLISHED)
    for key, array in PUBLISHED.items():
        if "_proj" in key:
            expected[key] = array.T
    if head_shape[0] == HIDDEN:
        expected["lm_head.weight"] = PUBLISHED["lm_head.weight"].T
    assert_same_arrays(weights_of(model), expected)


def test_resume_warns_of_the_order_that_it_gives_a_users_own_fused_weight(tmp_path):
    [warning] = resume_and_list_warnings(Decoder(fuses_qkv=True), save_published(tmp_path / "s"))
    assert "assumed: each qkv_proj holds q, k and v by groups of heads" in warning


@pytest.mark.slow
def test_strict_refuses_to_fuse_for_a_users_own_model_unless_told_the_family(tmp_path):
    source = save_published(tmp_path / "s")
    options = dict(dst_layout="fleet", model=f"{own_decoder.__file__}:build_fused", strict=True)
    with pytest.raises(InputError, match="each qkv_proj holds"):
        adapt(source, tmp_path / "t", **options)
    assert adapt(source, tmp_path / "t", family="llama", **options).assumptions == []

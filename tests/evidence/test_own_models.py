"""Given only the degrees, a conversion is exact, or it names a remedy that makes it so."""

import pytest

import pp_adaptor
from pp_adaptor import InputError
from tests.own_cases import CASES, each_case, function_for
from tests.rig.native import assert_resumes, native


@each_case("uniform by default", "weightless norms", "swiglu")
def test_it_is_exact_or_names_the_remedy(case, tmp_path):
    source = native(case.source)[0]
    remedy = dict(case.remedy)
    if remedy:
        with pytest.raises(InputError, match=f"--{next(iter(remedy))}"):
            pp_adaptor.adapt(source, tmp_path / "t", strict=True, **case.degrees)
    if "model" in remedy:
        remedy["model"] = function_for(case.target, tmp_path)
    pp_adaptor.adapt(source, tmp_path / "t", **case.degrees, **remedy)
    assert_resumes(case.source, case.target, tmp_path / "t")
    assert pp_adaptor.verify(source, tmp_path / "t", **case.family).differences == []


def test_a_shared_layer_may_count_as_a_block(tmp_path):
    """The source's cuts are then also the uniform ones, but the target's are not."""
    source = native(CASES["shared within a stage"].source)[0]
    with pytest.raises(InputError, match="name its blocks with --blocks"):
        pp_adaptor.adapt(source, tmp_path / "t", strict=True, dst_pp=3, shared_at="mixer=1,3")

"""Each module's rank and alpha, and the notes about an adapter that is of no use."""

import itertools
import re
import shutil

import numpy as np
import pytest

from pp_adaptor import InputError, adapt
from pp_adaptor.conventions.lora_settings import ModuleSetting
from tests.changes.test_lora import Case, Q, save_adapter
from tests.layouts.trainer_files import convert, edit_json

MODULES = [
    f"{root}layers.{block}.{module}"
    for root in ("", "model.", "vision_model.")
    for block in (1, 11)
    for module in ("mlp.up_proj", "mlp.gate_up_proj", "mlp_up_proj")
]
PATTERNS = [
    "up_proj",
    "proj",
    "mlp.up_proj",
    r"mlp\.up_proj",
    "1.mlp.up_proj",
    "layers..1.mlp.up_proj",
    "model.layers.1.mlp.up_proj",
    "^layers.1.mlp.up_proj",
    r"^model\.layers\.11\.mlp\.up_proj$",
    ".up_proj",
    ".*gate.*",
    r"layers\.\d\..*",
    "up_proj|gate_up_proj",
]


def test_a_module_takes_the_first_pattern_that_matches_it_as_a_regular_expression():
    for chosen in itertools.permutations(PATTERNS, 2):
        table = {pattern: rank for rank, pattern in enumerate(chosen, 1)}
        ranks = ModuleSetting({"r": 8, "rank_pattern": table}, "r")
        for module in MODULES:
            matching = [p for p in chosen if re.match(rf"(.*\.)?({p})$", module)]
            expected = table[matching[0]] if matching else 8
            assert ranks.look_up(f"{module}.weight") == expected, (chosen, module)


def test_a_damaged_pattern_is_refused():
    with pytest.raises(InputError, match="damaged pattern"):
        ModuleSetting({"rank_pattern": {"q_proj(": 2}}, "r")


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def test_a_pattern_for_each_module_gives_its_scale(case):
    edit_json(case.adapter / "adapter_config.json", alpha_pattern=dict.fromkeys(case.pairs, 2))
    convert(case.base, case.out, merge_lora=case.adapter)
    case.assert_merged(case.out, scale=0.5)


def test_a_missing_alpha_comes_with_the_value_that_paddleformers_uses(case):
    (case.adapter / "adapter_config.json").unlink()
    with pytest.raises(InputError, match="twice the rank, whatever their YAML says"):
        case.merge()


@pytest.mark.parametrize("route", ["merge", "to paddle", "copy"])
class TestNotes:
    def warnings_of(self, case, route, pairs, **settings):
        shutil.rmtree(case.adapter)
        save_adapter(case.adapter, pairs, **settings)
        if route == "merge":
            report = case.merge()
        elif route == "to paddle":
            report = adapt(case.adapter, case.out, dst_layout="unified", config=case.base)
        else:
            report = adapt(case.adapter, case.out)
        return [text for text in report.notices if text.startswith("warning")]

    def test_an_untrained_adapter(self, case, route):
        pairs = {module: (a, 0 * b) for module, (a, b) in case.pairs.items()}
        (warning,) = self.warnings_of(case, route, pairs)
        assert "adds nothing" in warning
        assert "all zeros" in warning

    def test_a_scale_of_zero(self, case, route):
        (warning,) = self.warnings_of(case, route, case.pairs, lora_alpha=0)
        assert "lora_alpha is 0" in warning

    @pytest.mark.parametrize("value", [np.nan, -np.inf])
    def test_a_value_that_is_not_finite(self, value, case, route):
        case.pairs[Q][1][3, 1] = value
        (warning,) = self.warnings_of(case, route, case.pairs)
        assert f"NaN or infinity, in {Q}.lora_B" in warning

    def test_one_idle_layer_is_no_cause(self, case, route):
        case.pairs[Q][1][...] = 0
        assert self.warnings_of(case, route, case.pairs) == []

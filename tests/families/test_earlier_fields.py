"""A family file may still use the field names of version 0.2.0."""

import re

import pytest

from pp_adaptor import InputError
from pp_adaptor.families.catalog import (
    FAMILY_FOLDER,
    list_shipped_names,
    load_family,
    load_family_by_library,
)

# This is not taken from the product's table, so that a name which is dropped there fails here.
NAMES_IN_0_2_0 = {
    "transformers_key": "theirs",
    "transformers_default": "their_default",
    "count_of_blocks_with": "blocks_with",
    "fixed_in_paddle": "their_fixed",
    "fixed_in_transformers": "our_fixed",
    "fixed_settings": "computes_with",
    "mtp_block_key": "extra_block",
    "saves_transposed": "saves_turned",
    "imports_as_in_0_1_0": "old_imports",
}


def spell_as_in_0_2_0(text):
    for name, earlier_name in NAMES_IN_0_2_0.items():
        text = re.sub(rf"\b{name}:", f"{earlier_name}:", text)
    return text


def load_text(text, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(text)
    return load_family(path)


def test_the_shipped_families_mean_the_same_under_the_earlier_names(tmp_path):
    all_text = ""
    for name in list_shipped_names():
        text = spell_as_in_0_2_0((FAMILY_FOLDER / f"{name}.yaml").read_text())
        all_text += text
        path = tmp_path / f"{name}.yaml"
        path.write_text(text)
        for library, shipped in load_family_by_library(name).items():
            earlier = load_family(path, library)
            assert earlier.file == shipped.file, (name, library)
            assert earlier.build == shipped.build, (name, library)
    for earlier_name in NAMES_IN_0_2_0.values():
        assert f"{earlier_name}:" in all_text


def test_a_setting_that_is_named_like_an_earlier_field_keeps_its_name(tmp_path):
    family = load_text("{name: mine, libraries: {paddle: {computes_with: {theirs: 1}}}}", tmp_path)
    assert family.build.fixed_settings == {"theirs": 1}


def test_both_names_of_one_field_are_refused(tmp_path):
    text = "{name: mine, libraries: {paddle: {fixed_settings: {a: 1}, computes_with: {a: 2}}}}"
    with pytest.raises(InputError, match="fixed_settings is given twice"):
        load_text(text, tmp_path)


def test_an_error_names_the_field_as_the_file_does(tmp_path):
    text = "name: mine\nhuggingface:\n  model_type: a\n  architecture: A\n  their_fixed: 3\n"
    with pytest.raises(InputError, match=r"line 5: their_fixed: "):
        load_text(text, tmp_path)

"""The quick ways of matching keys agree with a plain comparison of their components."""

from hypothesis import given
from hypothesis import strategies as st

from pp_adaptor.conventions import patterns
from pp_adaptor.conventions.keys import NUMBERED_KEY, find_numbered_prefixes
from tests.model.test_tensor import SEEDED

WORDS = ["experts", "local_experts", "shared_experts", "up", "up2", "1", "12", "a+b"]
KEYS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(".".join)
PATTERNS = st.lists(st.sampled_from([*WORDS, "*"]), min_size=1, max_size=2).map(".".join)


def has_pattern(pattern, key):
    wanted = pattern.split(".")
    words = key.split(".")
    runs = [words[start : start + len(wanted)] for start in range(len(words) - len(wanted) + 1)]
    return any(all(w in ("*", word) for w, word in zip(wanted, run)) for run in runs)


@SEEDED
@given(st.lists(PATTERNS, max_size=3), KEYS)
def test_a_pattern_matches_whole_components(some_patterns, key):
    expected = [has_pattern(pattern, key) for pattern in some_patterns]
    assert [bool(patterns.find_in_key(pattern, key)) for pattern in some_patterns] == expected
    assert patterns.has_any_pattern(some_patterns, key) == any(expected)


@SEEDED
@given(KEYS)
def test_only_whole_numbers_are_masked(key):
    words = ["*" if word.isdigit() else word for word in key.split(".")]
    assert patterns.mask_numbers(key) == ".".join(words)


def test_an_expert_has_a_number_and_something_after_it():
    assert patterns.parse_expert_key("experts.12.up") == ("experts.", 12)
    assert patterns.parse_expert_key("1.local_experts.3.up") == ("1.local_experts.", 3)
    assert patterns.replace_expert_number("1.experts.3.up", 10) == "1.experts.10.up"
    assert patterns.parse_expert_key("shared_experts.1.up") is None
    assert patterns.parse_expert_key("experts.1") is None


@SEEDED
@given(st.lists(KEYS, max_size=8).map(sorted))
def test_a_key_has_the_same_numbered_prefix_whatever_comes_before_it(keys):
    for key, numbered in zip(keys, find_numbered_prefixes(keys)):
        match = NUMBERED_KEY.fullmatch(key)
        expected = match and (match["stem"], int(match["number"]))
        assert (numbered and (numbered.stem, numbered.number)) == expected

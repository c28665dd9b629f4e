"""The segmenter against Paddle's SegmentLayers, and against brute force."""

from itertools import combinations, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import SegmentLayers

from pp_adaptor.conventions import cuts

seeded = settings(derandomize=True, deadline=None, max_examples=300)


def block(x):
    return x


def other(x):
    return x


@seeded
@given(st.integers(1, 16), st.integers(0, 60))
def test_uniform_is_paddles(pp, spare):
    entries = [other] * (pp + spare)
    expected = SegmentLayers(entries, pp, "uniform").do_segment()
    assert list(cuts.cut_uniformly(len(entries), pp)) == expected


@seeded
@given(
    st.lists(st.sampled_from([block, block, other]), min_size=4, max_size=40),
    st.integers(2, 4),
    st.integers(1, 3),
)
def test_by_layer_is_paddles(entries, pp, vp):
    try:
        expected = tuple(SegmentLayers(entries, pp, "layer:block", vp).do_segment())
    except AssertionError:
        expected = None
    blocks = [index for index, entry in enumerate(entries) if entry is block]
    assert cuts.cut_by_layer(blocks, len(entries), pp * vp) == expected


@seeded
@given(st.lists(st.integers(0, 50), min_size=4, max_size=10), st.integers(1, 4))
def test_balanced_has_the_lightest_heaviest_stage(weights, pp):
    def heaviest(bounds):
        return max(sum(weights[start:stop]) for start, stop in pairwise(bounds))

    chosen = cuts.cut_by_weight(weights, pp)
    choices = [(0, *inner, len(weights)) for inner in combinations(range(1, len(weights)), pp - 1)]
    assert chosen in choices
    assert heaviest(chosen) == min(map(heaviest, choices))

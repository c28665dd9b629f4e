"""Lists the ways of cutting a pipeline that would have given the source's own stages.

A pipeline is a list of *entries*. A job has Paddle cut it in one of two ways, and the files do not
say which. "uniform" gives each stage equally many entries. "layer" gives each equally many
*blocks*, which are the entries of one class. Take an embedding, four blocks and a head:

    pp = 2    both ways give   0 1 2 | 3 4 5
    pp = 4    uniform gives    0 | 1 | 2 3 | 4 5
              layer gives      0 1 | 2 | 3 | 4 5

An *explanation* is a way of cutting that gives the source's stages. A source at pp = 2 has both
here, and they disagree about a target at pp = 4. `Cuts` are the first entry of each of the pp × vp
chunks, and then the number of entries: (0, 3, 6) at pp = 2.

What is known of a job is kept as facts. Each has a `.value`, perhaps `alternatives` that fit the
files equally well, and a `doubt` if it is uncertain.
"""

from __future__ import annotations

from typing import NamedTuple

from ..conventions import cuts
from ..model.job import Blocks, Cuts, Job, Method
from ..model.model import Model
from .blocks import explains_stages, is_cut_by_blocks, list_likely_blocks

MAX_TRAILING_FUNCTIONS = 3
"""We allow for this many entries without weights after the last entry that has keys."""


class CutRule(NamedTuple):
    """A cut rule holds the inputs of Paddle's pipeline segmentation, apart from pp and vp."""

    method: Method
    entry_count: int
    blocks: Blocks = ()

    def compute_cuts(self, pp: int, vp: int) -> Cuts | None:
        """Returns the cuts at these degrees, or None where Paddle would refuse them."""
        if self.method == "layer":
            return cuts.cut_by_layer(self.blocks, self.entry_count, pp * vp)
        if vp > 1 or self.entry_count < pp:
            return None
        return cuts.cut_uniformly(self.entry_count, pp)


def list_layer_rules(job: Job) -> list[CutRule]:
    """Returns a cut by layer for the job's blocks, and then for each alternative to them."""
    blocks = job.pipeline.blocks
    entry_count = job.pipeline.entry_count.value
    return [CutRule("layer", entry_count, each) for each in (blocks.value, *blocks.alternatives)]


def list_uniform_rules(job: Job) -> list[CutRule]:
    """Returns a uniform cut for each length that the pipeline may have, with the shortest first.

    An entry may be a plain function, which has no weights. At the end of a pipeline it cannot be
    seen in the checkpoint, but it counts in a uniform cut.
    """
    shortest = job.pipeline.entry_count.value
    longest = shortest
    is_length_uncertain = job.pipeline.entry_count.doubt is not None
    if is_length_uncertain:
        longest += MAX_TRAILING_FUNCTIONS
    return [CutRule("uniform", entry_count) for entry_count in range(shortest, longest + 1)]


def has_likely_blocks(rule: CutRule, model: Model, job: Job) -> bool:
    """Tells whether the rule's blocks are the job's, or those that an ordinary model would have."""
    return rule.blocks in (job.pipeline.blocks.value, *list_likely_blocks(model))


def list_explanations(model: Model, job: Job) -> list[CutRule]:
    """Returns the rules that put the model on the stages where it is, with the likeliest first."""
    layer_rules = _find_explaining_layer_rules(model, job)
    uniform_rules = _find_explaining_uniform_rules(model, job)
    likely_rules = [rule for rule in layer_rules if has_likely_blocks(rule, model, job)]
    unlikely_rules = [rule for rule in layer_rules if rule not in likely_rules]
    explanations = [*likely_rules, *uniform_rules, *unlikely_rules]

    # If pp-adapt wrote the source, its pp-adapt.json has the method, either as known or as a guess.
    # A known (`is_recorded`) method rules out the other, unless none of its own rules explains the
    # source. A guess only goes first.
    method = job.pipeline.method
    rules_of_method = [rule for rule in explanations if rule.method == method.value]
    if method.is_recorded and rules_of_method:
        return rules_of_method
    if method.value == "uniform":
        return [*uniform_rules, *layer_rules]
    return explanations


def _find_explaining_layer_rules(model: Model, job: Job) -> list[CutRule]:
    return [rule for rule in list_layer_rules(job) if is_cut_by_blocks(model, job, rule.blocks)]


def _find_explaining_uniform_rules(model: Model, job: Job) -> list[CutRule]:
    rules = []
    for rule in list_uniform_rules(job):
        if explains_stages(model, job, rule.compute_cuts(job.pp.value, job.vp.value)):
            rules.append(rule)
    return rules

"""This is the schema of `spellings` in a library's file: how its jobs write their arguments.

A *setting* is our name for one thing that arguments say, such as "mp" for the tensor degree. A
*key* is a library's name for it, such as `tensor_parallel_degree`. A key inside a section of the
file has a path with dots, such as `Distributed.mp_degree`.
"""

from __future__ import annotations

from dataclasses import dataclass, field

DEGREE_SETTINGS = ("mp", "pp", "vp", "sharding", "dp", "ep", "cp", "sep", "expert_mp")
"""These settings are degrees of parallelism. `expert_mp` is a tensor degree for experts alone."""

Condition = dict[str, list[str]]
"""A condition holds if the value of each of its keys has one of the listed words.

A value may have several words, as `stage2 offload` does. An item such as "a b" asks for both.
"""


@dataclass(frozen=True)
class Case:
    """A case is one answer to a question about a job. We take the first case that holds."""

    answer: str
    when: Condition = field(default_factory=dict)


@dataclass(frozen=True)
class SwitchRule:
    """A job that meets the condition must have these switches once a degree is above 1."""

    degree: str
    when: Condition
    needs: dict[str, bool]


@dataclass(frozen=True)
class Spelling:
    """A spelling is one way to write a job's arguments. A library's releases may differ in it."""

    extends: str = ""
    """This names a library, whose first spelling supplies every field that is not set here."""
    packages: list[str] = field(default_factory=list)
    """A training_args.bin that names classes of one of these Python packages is of this library."""
    marks: list[str] = field(default_factory=list)
    """These keys set its files apart from those of libraries that spell their degrees alike."""
    sections: list[str] = field(default_factory=list)
    """A file may have its keys in these sections, as well as at the top."""
    base_file_key: str = ""
    """This key names another file, which supplies every key that the file leaves out."""

    keys: dict[str, list[str]] = field(default_factory=dict)
    """For each setting, these are the keys that give it. The usual one comes first."""
    defaults: dict[str, str] = field(default_factory=dict)
    """These are the values of the keys that a file leaves out."""
    cut_method_key: str = ""
    """This key says by which method the pipeline is cut."""
    empty_layers_keys: list[str] = field(default_factory=list)
    """These keys count the empty layers that pad the pipeline."""
    switch_lists: list[str] = field(default_factory=list)
    """The value of each of these keys is a list of switches that are on."""
    other_keys: list[str] = field(default_factory=list)
    """These keys look like degrees, but have no bearing on a checkpoint."""

    sharding_kinds: list[Case] = field(default_factory=list)
    """If no case holds, the job does not shard."""
    layouts: list[Case] = field(default_factory=list)
    """The answer is the layout from which the job resumes."""
    dtypes: list[Case] = field(default_factory=list)
    """The answer is the type of the job's weights."""
    spreads_weights: Condition = field(default_factory=dict)
    """Under this condition, each sharding rank loads only a share of the weights."""
    deals_experts_over_dp: Condition = field(default_factory=dict)
    """Under this condition, each data-parallel rank has experts and files of its own."""
    sequence_parallel: Condition = field(default_factory=dict)
    """Under this condition, the job's linear layers are of other classes at mp > 1."""
    trains_lora: list[Condition] = field(default_factory=list)
    unwritten_rank_files: list[Condition] = field(default_factory=list)
    """Under any of these, the job's per-rank files have a form that pp-adapt does not write."""
    unsupported: list[Condition] = field(default_factory=list)
    """Under any of these, pp-adapt cannot tell what the job loads in any layout."""
    holds_at_one: dict[str, list[Condition]] = field(default_factory=dict)
    """For each degree, these are the conditions under which the job requires it to be 1."""
    switch_rules: list[SwitchRule] = field(default_factory=list)
    needs_hybrid: list[Condition] = field(default_factory=list)
    """Under any of these, the job refuses to start unless some degree besides dp is above 1."""
    architectures_without_plain_dp: list[str] = field(default_factory=list)
    """A model whose class name contains one of these uses dp only to distribute its experts."""
    evaluates: list[Condition] = field(default_factory=list)
    """Under any of these, a job with a pipeline must evaluate in its own micro-batch size."""

    shards_over_remaining_ranks: bool = False
    """This is set if a job that shards, but names no sharding degree, uses all remaining ranks."""
    ep_divides_sharding: bool = False
    """This is set if experts are dealt over sharding ranks alone, and not over mp ranks too."""
    builds_plain_model_on_one_stage: bool = False
    """This is set if the job saves a PipelineLayer's keys only at pp > 1."""
    has_no_rank_folder_on_one_rank: bool = False
    """This is set if a job of one rank loads its files from the checkpoint's folder itself."""

"""What a user can tell about a checkpoint, where its files cannot."""

from dataclasses import dataclass, field
from typing import Annotated

from .formats.number_lists import parse_table
from .model.facts import Basis, Fact, assumed
from .model.job import ExpertNumbers, Method, Naming, OwnerRule, ShardingKind
from .option_types import CHECKS, GUESSES, MODEL, About, Checked, Count, Text
from .paths import AnyPath


@dataclass(frozen=True, kw_only=True)
class Hints(Checked):
    family: Annotated[
        AnyPath | None,
        About(MODEL, "A model family's name, or a family file. Default: by its keys."),
    ] = None
    src_library: Annotated[Text, About(MODEL, "The library that built the source's model.")] = None
    config: Annotated[AnyPath | None, About(MODEL, "The model's config.json.")] = None
    num_heads: Annotated[Count, About(MODEL, "Attention heads.")] = None
    num_kv_heads: Annotated[Count, About(MODEL, "Key and value heads.")] = None

    src_pp: Annotated[Count, About(CHECKS, "Pipeline degree.")] = None
    src_mp: Annotated[Count, About(CHECKS, "Tensor degree.", "src_tp")] = None
    sharding: Annotated[Count, About(CHECKS, "Sharding degree.", "src_sharding")] = None

    src_vp: Annotated[Count, About(GUESSES, "The source's virtual pipeline degree.")] = None
    transformer_layer_num: Annotated[Count, About(GUESSES, "How many entries are blocks.")] = None
    blocks: Annotated[Text, About(GUESSES, "Which entries are blocks, as 1-4,6.")] = None
    num_entries: Annotated[Count, About(GUESSES, "Pipeline entries, functions included.")] = None
    shared_at: Annotated[
        Text, About(GUESSES, "Entries that use each shared layer, as embed=0,9.")
    ] = None
    names: Annotated[
        Naming | None, About(GUESSES, "Whether tensor names restart on each stage.")
    ] = None
    name_steps: Annotated[
        Text, About(GUESSES, "Name numbers that one block takes, as linear=5.")
    ] = None
    trainable: Annotated[
        Text, About(GUESSES, "Keys that have no optimizer state yet are trained, as a.b,c.")
    ] = None
    frozen: Annotated[Text, About(GUESSES, "Keys that are to get no zero state.")] = None
    src_sharding_kind: Annotated[
        ShardingKind | None, About(GUESSES, "How the source is sharded.")
    ] = None
    owners: Annotated[
        OwnerRule | None, About(GUESSES, "How stage 1 V1 deals parameters to ranks.")
    ] = None
    bucket_mb: Annotated[Count, About(GUESSES, "Stage 1 V2's comm_buffer_size_MB.")] = None
    src_experts: Annotated[
        ExpertNumbers | None, About(GUESSES, "How the source's ranks number their experts.")
    ] = None

    @property
    def steps(self) -> dict[str, int]:
        table = parse_table(self.name_steps, "name_steps")
        return {prefix: numbers[0] for prefix, numbers in table.items()}

    def basis_of(self, name: str) -> Basis:
        return "given"

    def source_method(self) -> Fact[Method]:
        return assumed("layer")


@dataclass(frozen=True, kw_only=True)
class Recalled(Hints):
    """Hints of which some come from a manifest. What was a guess there is a guess still."""

    bases: dict[str, Basis] = field(default_factory=dict)
    method: Fact[Method] = field(default_factory=lambda: assumed("layer"))

    def basis_of(self, name: str) -> Basis:
        return self.bases.get(name, "given")

    def source_method(self) -> Fact[Method]:
        return self.method

"""Lists what a user can tell about a checkpoint, where its files cannot.

Each field is a flag of every command that reads a checkpoint, and is None unless it was passed.
Its `About` gives the flag's group in the help, its help text, and any other name for it. The flags
in the group CHECKS are compared with the files, and those in GUESSES replace a guess.
"""

from dataclasses import dataclass, field
from typing import Annotated

from .formats.number_lists import parse_table
from .model.facts import Basis, Fact, assumed
from .model.job import ExpertNumbers, Method, NamingRule
from .model.sharding import OwnerRule, ShardingKind
from .option_types import CHECKS, GUESSES, MODEL, About, CheckedOptions, Count, Text
from .paths import AnyPath


@dataclass(frozen=True, kw_only=True)
class Hints(CheckedOptions):
    """Hints are the flags that describe the source, as opposed to those that ask for a target."""

    family: Annotated[
        AnyPath | None,
        About(
            MODEL,
            "The model's architecture: a family's name, or a family file. Default: by its config "
            "or its keys.",
        ),
    ] = None
    src_library: Annotated[Text, About(MODEL, "The library that built the source's model.")] = None
    config: Annotated[
        AnyPath | None,
        About(
            MODEL,
            "The model's config.json or its folder, where the checkpoint has none. "
            "An export also takes the tokenizer from there.",
        ),
    ] = None
    num_heads: Annotated[
        Count, About(MODEL, "The number of attention heads, where there is no config.")
    ] = None
    num_kv_heads: Annotated[Count, About(MODEL, "The number of key and value heads.")] = None

    src_pp: Annotated[Count, About(CHECKS, "The pipeline degree.")] = None
    src_mp: Annotated[Count, About(CHECKS, "The tensor degree.", "src_tp")] = None
    sharding: Annotated[Count, About(CHECKS, "The sharding degree.", "src_sharding")] = None

    src_vp: Annotated[Count, About(GUESSES, "The source's virtual pipeline degree.")] = None
    transformer_layer_num: Annotated[
        Count,
        About(GUESSES, "The number of transformer blocks."),
    ] = None
    blocks: Annotated[
        Text, About(GUESSES, "Which of the pipeline's entries are those blocks, as 1-4,6.")
    ] = None
    num_entries: Annotated[
        Count, About(GUESSES, "The length of the pipeline's list of layers, functions included.")
    ] = None
    shared_at: Annotated[
        Text, About(GUESSES, "The entries that use each shared layer, as embed=0,9.")
    ] = None
    names: Annotated[
        NamingRule | None,
        About(GUESSES, "Whether each stage numbers its tensor names from 0, or they stay."),
    ] = None
    name_steps: Annotated[
        Text,
        About(
            GUESSES,
            "How many layers of a class one block creates, as layer_norm=3, if some have no "
            "weights.",
        ),
    ] = None
    trainable: Annotated[
        Text,
        About(
            GUESSES, "Keys that the job trains, though they have no optimizer state yet, as a.b,c."
        ),
    ] = None
    frozen: Annotated[Text, About(GUESSES, "Keys that the job does not train.")] = None
    src_sharding_kind: Annotated[
        ShardingKind | None, About(GUESSES, "How the source job has sharded its optimizer.")
    ] = None
    owners: Annotated[
        OwnerRule | None,
        About(
            GUESSES,
            "How v1 sharding gives each parameter's state to a rank. `all` gives it to every rank.",
        ),
    ] = None
    bucket_mb: Annotated[
        Count, About(GUESSES, "The job's comm_buffer_size_MB, for v2 sharding.")
    ] = None
    src_experts: Annotated[
        ExpertNumbers | None, About(GUESSES, "How the source's ranks number their experts.")
    ] = None

    @property
    def steps(self) -> dict[str, int]:
        """The steps are --name_steps as a table, such as {"layer_norm": 3}."""
        table = parse_table(self.name_steps, "name_steps")
        return {prefix: numbers[0] for prefix, numbers in table.items()}

    def get_basis(self, name: str) -> Basis:
        """Returns how the hint of this name is known. Without a manifest, the user has given it."""
        return "given"

    def recall_method(self) -> Fact[Method]:
        """Returns how the source's pipeline was cut. Only a manifest can know that."""
        return assumed("layer")

    def recall_follows_family(self) -> bool | None:
        """Tells whether an earlier conversion knew the family to fit, or None without one."""
        return None


@dataclass(frozen=True, kw_only=True)
class RecalledHints(Hints):
    """Some of these hints come from the manifest of the conversion that wrote the checkpoint."""

    bases: dict[str, Basis] = field(default_factory=dict)
    """`bases` says how each recalled hint is known. What was a guess then is a guess still."""
    method: Fact[Method] = field(default_factory=lambda: assumed("layer"))
    follows_family: bool | None = None

    def get_basis(self, name: str) -> Basis:
        return self.bases.get(name, "given")

    def recall_method(self) -> Fact[Method]:
        return self.method

    def recall_follows_family(self) -> bool | None:
        return self.follows_family

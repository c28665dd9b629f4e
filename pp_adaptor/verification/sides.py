"""The two sides of a comparison: the source and the target."""

from __future__ import annotations

from dataclasses import dataclass

from ..conventions.config import Config
from ..conventions.patterns import collect_components
from ..extract import Extraction
from ..families.catalog import TRANSFORMERS
from ..families.family import Family
from ..model.files import PeftFiles
from ..model.model import Heads, ServingRanks
from .copies import Copy
from .whole import SplitRules


@dataclass
class Side:
    """A side is a checkpoint and its tensors, which verify transforms to make them comparable."""

    checkpoint: Extraction
    """`checkpoint` is the indexed checkpoint: its model, the job that saved it, and its files."""
    copies: list[Copy]
    """`copies` has each parameter once for each pipeline stage that holds it."""
    family: Family | None = None
    """`family` describes the architecture under the copies' present keys. `forms.py` sets it."""
    heads: Heads | None = None
    """`heads` has the numbers of attention heads, which unfusing q, k and v needs."""
    config: Config | None = None
    """`config` has the sizes on which other orders depend. It may be the other side's."""

    @property
    def is_pytorch(self) -> bool:
        return self.checkpoint.job.library.value == TRANSFORMERS

    def collect_module_names(self) -> set[str]:
        """Returns every word of the copies' keys, such as `qkv_proj`. A number counts as `*`."""
        return collect_components(copy.key for copy in self.copies)

    def make_tp_split_rules(self) -> SplitRules:
        """Returns the rules for how tensor parallelism splits each of the copies."""
        return SplitRules(self.family, self.heads, self.copies, self.config)


def is_peft_adapter(checkpoint: Extraction) -> bool:
    return isinstance(checkpoint.job.files, PeftFiles)


def are_of_different_kinds(source: Extraction, target: Extraction) -> bool:
    """Tells whether just one of the two is a PEFT adapter, or just one is split for inference.

    The tensors of such a pair cannot be matched one to one.
    """
    if is_peft_adapter(source) != is_peft_adapter(target):
        return True
    return isinstance(source.model, ServingRanks) != isinstance(target.model, ServingRanks)

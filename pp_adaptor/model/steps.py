"""The steps that a conversion can consist of.

A step is data: it says what is to be done, and does nothing itself. `segment/plan.py` chooses the
steps, `segment/run.py` carries them out, and verify replays them with its own code. The manifest
stores them under their class names, so those names and their fields are part of its format.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import fsum
from typing import TypeVar

from msgspec import Struct

from .job import KeyStyle
from .rule import Rule


class _Step(Struct, frozen=True, tag=True, tag_field="step", omit_defaults=True):
    @property
    def needs_whole_tensors(self) -> bool:
        """Whether the parts that tensor parallelism has split must be joined before this step."""
        return False


class _StepOnWholeTensors(_Step, frozen=True):
    @property
    def needs_whole_tensors(self) -> bool:
        return True


# These steps settle which values the weights have.


class ChooseCopies(_Step, frozen=True):
    """The fields hold the values of --replicas and --shared_copy, which later steps obey."""

    replicas: str | None = None
    shared_copy: str | None = None

    def describe(self) -> str:
        choices = []
        if self.replicas:
            choices.append(f"the {self.replicas} of the ranks' copies")
        if self.shared_copy:
            choices.append(f"the {self.shared_copy} stage's copy of a shared layer")
        return f"Where copies differ, take {' and '.join(choices)}."


class Average(_Step, frozen=True):
    sources: tuple[str, ...]
    """These say where the checkpoints lay. The last is the source of the conversion.

    verify uses them only to choose among listed folders.
    """
    weights: tuple[float, ...]
    """A source's share is its weight over the sum of these."""
    for_training: bool = False
    """The mean is first rounded to float32, as the master weight that the weight is made from."""

    def describe(self) -> str:
        total = fsum(self.weights)
        shares = []
        for source, weight in zip(self.sources, self.weights):
            shares.append(f"{weight / total:.4g} of {source}")
        return f"Average the weights: {', '.join(shares)}."


class TakeEma(_Step, frozen=True):
    def describe(self) -> str:
        return "Replace the weights with their moving averages."


class DropEma(_Step, frozen=True):
    def describe(self) -> str:
        return "Leave out the moving averages."


class Dequantise(_Step, frozen=True):
    dtype: str

    def describe(self) -> str:
        return f"Multiply the FP8 weights by their scales, to give {self.dtype}."


class MergeLora(_StepOnWholeTensors, frozen=True):
    adapter: str
    """This says where the adapter lay. verify uses it only to choose among listed folders."""
    alpha: float | None = None

    def describe(self) -> str:
        return f"Add the LoRA in {self.adapter} to the weights."


class Cast(_Step, frozen=True):
    dtype: str
    cast_all: bool = False

    def describe(self) -> str:
        return f"Cast the weights to {self.dtype}."


class WidenRouters(_Step, frozen=True):
    def describe(self) -> str:
        return "Widen to float32 any weights that the library trains so, such as routers."


# These steps change the model's form.


class CarrySettings(_Step, frozen=True):
    library: str
    """This is the library that is to read the config."""

    def describe(self) -> str:
        return f"Adjust the config's settings to how {self.library} reads them."


class FromTransformers(_Step, frozen=True):
    library: str

    def describe(self) -> str:
        return f"Give the model the keys and shapes of {self.library}."


class ToTransformers(_Step, frozen=True):
    def describe(self) -> str:
        return "Give the model the keys and shapes of transformers."


class KeepTransformersFormat(_Step, frozen=True):
    def describe(self) -> str:
        return "Keep the keys and shapes of transformers."


class FromPeft(_Step, frozen=True):
    library: str
    alpha: float | None = None

    def describe(self) -> str:
        return f"Give the adapter the keys and shapes of {self.library}."


class ToPeft(_Step, frozen=True):
    alpha: float | None = None

    def describe(self) -> str:
        return "Give the adapter the keys and shapes of PEFT."


class ApplyRules(_Step, frozen=True):
    rules: list[Rule]

    @property
    def needs_whole_tensors(self) -> bool:
        return any(rule.needs_whole_tensors for rule in self.rules)

    def describe(self) -> str:
        verbs = dict.fromkeys(rule.verb for rule in self.rules)
        return f"Apply the rules: {', '.join(verbs)}."


class ChangeLibrary(_StepOnWholeTensors, frozen=True):
    library: str

    def describe(self) -> str:
        return f"Give the model the keys and shapes of {self.library}."


class MatchFusions(_StepOnWholeTensors, frozen=True):
    def describe(self) -> str:
        return "Fuse the sublayers that the target job fuses, and no others."


class ResizeVocabulary(_StepOnWholeTensors, frozen=True):
    size: int

    def describe(self) -> str:
        return f"Pad or trim the vocabulary to {self.size} rows."


class UntieHead(_Step, frozen=True):
    def describe(self) -> str:
        return "Give the model an output layer of its own, as a copy of the word table."


# These steps deal the model to the target's ranks.


class CheckSplits(_Step, frozen=True):
    def describe(self) -> str:
        return "Check the family's tensor-parallel rules against the tensors."


class JoinTensorParallel(_Step, frozen=True):
    degree: int
    is_undone: bool = False
    """The next step splits the tensors as they were, so a weight may as well keep its parts."""

    def describe(self) -> str:
        return f"Join the parts of {self.degree} tensor-parallel ranks."


class SplitTensorParallel(_Step, frozen=True):
    degree: int
    whole_experts: bool = False
    """Expert parallelism deals whole experts to the same ranks, so those are not split."""
    keeps_axes: bool = False
    """The axes that the source's files record outrank those of the family."""
    plain_slices: bool = False
    """The job is semi-automatic, so a fused weight is cut like any other."""

    def describe(self) -> str:
        return f"Split the tensors over {self.degree} tensor-parallel ranks."


class SpellKeys(_Step, frozen=True):
    style: KeyStyle

    def describe(self) -> str:
        if self.style == "pipeline":
            return "Spell the keys as a PipelineLayer does."
        if self.style == "model if known":
            return "Spell the keys as the unpipelined model does, if a family says how."
        return "Spell the keys as the unpipelined model does."


class PlaceOnStages(_Step, frozen=True):
    pp: int
    vp: int = 1
    segment_method: str | None = None
    pipe_settings: dict[str, str | int] | None = None
    """These are the settings of the cut in the target job's arguments, if those are known."""

    def describe(self) -> str:
        stages = f"{self.pp} stages"
        if self.pp == 1:
            stages = "one stage"
        if self.vp > 1:
            stages += f" of {self.vp} chunks each"
        return f"Give the layers to {stages}, and name their tensors as the job will."


class KeepOwnStage(_Step, frozen=True):
    def describe(self) -> str:
        return "Leave out the blocks of other stages."


class FillExample(_Step, frozen=True):
    def describe(self) -> str:
        return "Take the stages, keys and tensor names from the target job."


class CutForServing(_Step, frozen=True):
    sizes: dict[str, int]
    """This says into how many parts each of attn, moe and embed is cut."""

    def describe(self) -> str:
        sizes = ", ".join(f"{name} {size} ways" for name, size in self.sizes.items())
        return f"Cut the weights for serving: {sizes}."


# These steps decide what is saved besides the weights.


class DropFrozenBase(_Step, frozen=True):
    def describe(self) -> str:
        return "Leave out the frozen weights that the LoRA adapts."


class DropOptimizer(_Step, frozen=True):
    def describe(self) -> str:
        return "Leave out the optimizer state."


class CompleteOptimizerState(_Step, frozen=True):
    trainable: str | None = None
    frozen: str | None = None

    def describe(self) -> str:
        return "Add any optimizer state that the job needs and the source lacks."


Step = (
    ChooseCopies
    | Average
    | TakeEma
    | DropEma
    | Dequantise
    | MergeLora
    | Cast
    | WidenRouters
    | CarrySettings
    | FromTransformers
    | ToTransformers
    | KeepTransformersFormat
    | FromPeft
    | ToPeft
    | ApplyRules
    | ChangeLibrary
    | MatchFusions
    | ResizeVocabulary
    | UntieHead
    | CheckSplits
    | JoinTensorParallel
    | SplitTensorParallel
    | SpellKeys
    | PlaceOnStages
    | KeepOwnStage
    | FillExample
    | CutForServing
    | DropFrozenBase
    | DropOptimizer
    | CompleteOptimizerState
)

StepKind = TypeVar("StepKind", bound=Step)


def find_step(plan: Iterable[Step], kind: type[StepKind]) -> StepKind | None:
    """Returns the first step of this kind, if the plan has one."""
    for step in plan:
        if isinstance(step, kind):
            return step
    return None

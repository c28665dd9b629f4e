"""What one rank's model shows of its job. It holds no values, and needs no Paddle to be read."""

from msgspec import Struct

from ..model.job import Cuts, Degrees
from ..model.model import OptimizerEntry


class Held(Struct, frozen=True):
    key: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    is_split: bool
    optimizer_entry: OptimizerEntry
    read_by: str = ""
    """The package whose code calls this tensor's sublayer, and so reads a fused output."""


class PipelineEntry(Struct, frozen=True):
    kind: str
    """The name of its class, or nothing for a function."""
    shared: str = ""
    by_function: bool = False


class Stage(Struct, frozen=True):
    number: int
    tensors: list[Held]
    entries: list[PipelineEntry] = []
    """Those of the whole pipeline. A model that is no PipelineLayer has none."""
    cuts: Cuts = ()
    vp: int = 1
    dualpipe: bool = False


class Question(Struct, frozen=True):
    """What the process that builds the model is asked."""

    function: str
    degrees: Degrees
    answer_path: str
    is_lazy: bool


class Answer(Struct, frozen=True):
    stages: list[Stage] = []
    problem: str = ""
    is_final: bool = False
    """The problem has nothing to do with the lack of memory for weights."""

"""The entries of a library's Pipe model, and where it cuts them.

A Pipe model saves under the unpipelined model's keys. These show neither its empty layers nor
the place of its multi-token prediction (MTP) layers, and both of those move its cuts.
"""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from itertools import pairwise

from ..conventions import cuts
from ..conventions.config import Config, of_the_text, whole_number
from ..errors import InputError
from ..model.job import Cuts, Job
from ..model.model import Adapter, Layer, Model
from .catalog import family_of, libraries
from .schema import PipeClass

UNIFORM, BY_LAYER = "uniform", "layer:"
EMPTY_CLASS = "EmptyLayer"
MOST_EMPTY_LAYERS = 1_000
_IN_MTP_BLOCKS = "eh_proj"
_IN_LOOSE_MTP_KEYS = ".mtp_"


@dataclass(frozen=True)
class PipeSettings:
    """What a job tells its Pipe class."""

    method: str
    """A seg_method. Boundaries are text too, such as "[0,3,6]"."""
    empty_in_head: int = 0
    empty_in_tail: int = 0


def pipe_class_of(model: Model, job: Job) -> PipeClass | None:
    """Returns None for a job that builds a PipelineLayer of its own."""
    library = libraries().get(job.library.value)
    if library is None or library.pipe_class is None or model.has_pipeline_keys:
        return None
    family = family_of(model, job)
    if family is None:
        return library.pipe_class
    if family.file.pipe_class:
        return family.file.pipe_class
    return dataclasses.replace(
        library.pipe_class,
        block_class=family.build.block_class or library.pipe_class.block_class,
        mtp_class=family.build.mtp_class or library.pipe_class.mtp_class,
    )


def in_pipe_order(model: Model, job: Job) -> Model:
    """Lists the layers as the job constructs them, which decides their names and their owners."""
    pipe_class = pipe_class_of(model, job)
    if pipe_class is None or job.pp.value == 1 or job.files.has_whole_tensors:
        return model
    entries = PipeEntries(model, job, pipe_class, PipeSettings(pipe_class.method))
    if not entries.mtp_blocks:
        return model
    return model.replace_layers(sorted(model.layers, key=entries.entry_of))


def find_blocks_after_norm(model: Model, job: Job) -> list[int]:
    """Returns the MTP layers, if the job's Pipe class builds them after the final norm."""
    pipe_class = pipe_class_of(model, job)
    if pipe_class is None or "mtp" not in pipe_class.after_blocks:
        return []
    if "norm" not in pipe_class.after_blocks[: pipe_class.after_blocks.index("mtp")]:
        return []
    return PipeEntries(model, job, pipe_class, PipeSettings(pipe_class.method)).mtp_blocks


def read_settings(model: Model, job: Job, pipe_class: PipeClass) -> PipeSettings:
    """Reads the config. What it leaves out has the library's default."""
    config = of_the_text(model.config or {})
    family = family_of(model, job)
    method = pipe_class.method
    if pipe_class.method_setting and family and family.build.seg_method:
        method = family.build.seg_method
    stated = config.get(pipe_class.method_setting)
    if isinstance(stated, str):
        method = stated
    elif stated is not None:
        method = json.dumps(stated, separators=(",", ":"))
    empty_in_head = count_empty_in_head(model, job, pipe_class)
    return PipeSettings(method, empty_in_head, _count_empty_layers(config, pipe_class.tail_setting))


def count_empty_in_head(model: Model, job: Job, pipe_class: PipeClass) -> int:
    """The blocks' numbers outrank the config, which the library saves without this setting."""
    if not pipe_class.head_setting:
        return 0
    config = of_the_text(model.config or {})
    return _first_block_number(model, job) or _count_empty_layers(config, pipe_class.head_setting)


def spell_settings(settings: PipeSettings, pipe_class: PipeClass) -> dict[str, str | int]:
    """Returns those of the settings that the library has, under its names for them."""
    spelled: dict[str, str | int] = {
        pipe_class.method_setting: settings.method,
        pipe_class.head_setting: settings.empty_in_head,
        pipe_class.tail_setting: settings.empty_in_tail,
    }
    return {name: value for name, value in spelled.items() if name}


def spell_boundaries(bounds: Cuts) -> str:
    return json.dumps(bounds[:-1], separators=(",", ":"))


def _count_empty_layers(config: Config, key: str) -> int:
    count = config.get(key) or 0
    is_number = isinstance(count, int) or (str(count).isdecimal() and len(str(count)) < 20)
    if not is_number or not 0 <= int(count) <= MOST_EMPTY_LAYERS:
        raise InputError(
            f"the config's {key} is {count!r}: expected a whole number "
            f"from 0 to {MOST_EMPTY_LAYERS:,}"
        )
    return int(count)


def _first_block_number(model: Model, job: Job) -> int:
    """The empty layers in front may take the first numbers. A LoRA may skip blocks too."""
    blocks = job.pipeline.blocks.value
    held = {layer.index for layer in model.layers}
    number = next((number for number, index in enumerate(blocks) if index in held), 0)
    if not isinstance(model, Adapter):
        return number
    key = libraries()[job.library.value].first_block
    return min(number, _count_empty_layers(of_the_text(model.config or {}), key))


class PipeEntries:
    """The list that a Pipe class with these settings gives to Paddle's PipelineLayer."""

    def __init__(
        self, model: Model, job: Job, pipe_class: PipeClass, settings: PipeSettings
    ) -> None:
        """`job` says which of the model's layers are blocks, and how many others there are."""
        self.model = model
        self.pipe_class = pipe_class
        self.settings = settings
        self.config = of_the_text(model.config or {})
        self.classes: list[str] = []
        """Each entry's class name. It is empty for the entries that no method counts."""
        self.entry_by_index: dict[int, int] = {}
        self.loose_mtp_entry: int | None = None
        """The one entry of ERNIE's MTP tensors, whose keys belong to no block."""

        numbered = job.pipeline.blocks.value
        if pipe_class.head_setting:
            numbered = numbered[_first_block_number(model, job) :]
        self.mtp_blocks = self._find_mtp_blocks(numbered)
        self.blocks = [index for index in numbered if index not in self.mtp_blocks]
        first_block = min(job.pipeline.blocks.value, default=job.pipeline.entry_count.value)
        after_blocks = max(job.pipeline.blocks.value, default=job.pipeline.entry_count.value) + 1
        self._list_entries(range(first_block), range(after_blocks, job.pipeline.entry_count.value))

    def _find_mtp_blocks(self, numbered: tuple[int, ...]) -> list[int]:
        marked = {
            layer.index
            for layer in self.model.layers
            if any(parameter.key.startswith(_IN_MTP_BLOCKS) for parameter in layer.parameters)
        }
        if isinstance(self.model, Adapter):  # It need not touch the sublayer that marks them.
            count = whole_number(self.config, "num_hidden_layers") or len(numbered)
            marked.update(numbered[count:])
        return [index for index in numbered if index in marked]

    def _list_entries(self, before: range, after: range) -> None:
        for index in before:
            self._append(index, "")
        self.classes += [EMPTY_CLASS] * self.settings.empty_in_head
        for index in self.blocks:
            self._append(index, self.pipe_class.block_class)
        # Without a family, the norm and the output layer are not told apart.
        norm = after[:-1]
        for kind in self.pipe_class.after_blocks:
            if kind == "empty":
                self.classes += [EMPTY_CLASS] * self._count_empty_in_tail()
            elif kind == "mtp":
                self._append_mtp_layers()
            else:
                for index in norm:
                    self._append(index, "")
        for index in after[len(norm) :]:
            self._append(index, "")
        for index in self.mtp_blocks:  # A class that builds none ignores them on any stage.
            self.entry_by_index.setdefault(index, len(self.classes) - 1)

    def _append(self, index: int, class_name: str) -> None:
        self.entry_by_index[index] = len(self.classes)
        self.classes.append(class_name)

    def _append_mtp_layers(self) -> None:
        if not self.pipe_class.mtp_class:
            return
        for index in self.mtp_blocks:
            self._append(index, self.pipe_class.mtp_class)
        outer_layers = (layer for layer in self.model.layers if not layer.prefix)
        if any(map(count_loose_mtp_tensors, outer_layers)):
            self.loose_mtp_entry = len(self.classes)
            self.classes.append(self.pipe_class.mtp_class)

    def _count_empty_in_tail(self) -> int:
        if self.pipe_class.mtp_takes_empty_places and self.loose_mtp_entry is not None:
            taken = _count_empty_layers(self.config, "num_nextn_predict_layers")
            return max(0, self.settings.empty_in_tail - taken)
        return self.settings.empty_in_tail

    def entry_of(self, layer: Layer) -> int:
        if self.loose_mtp_entry is not None and not layer.prefix:
            is_all_mtp = count_loose_mtp_tensors(layer) == len(layer.parameters)
            if is_all_mtp:
                return self.loose_mtp_entry
        return self.entry_by_index.get(layer.index, len(self.classes) - 1)

    def find_stages(self, bounds: Cuts, pp: int) -> list[int]:
        """Returns the stage of each of the model's layers."""
        return [cuts.stage_of(bounds, self.entry_of(layer), pp) for layer in self.model.layers]

    def falls_back(self, pp: int) -> bool:
        """Whether the class gives up its own method at this degree, and cuts uniformly."""
        tested = self.pipe_class.uniform_unless_pp_divides
        if not tested or self.settings.method != self.pipe_class.method:
            return False
        count = len(self.blocks)
        if "empty" in tested:
            count += self.settings.empty_in_tail
        return count % pp != 0

    def cut(self, pp: int, vp: int) -> Cuts | None:
        """Returns None where the model cannot be built at these degrees."""
        method = self.settings.method
        if self.falls_back(pp):
            method = UNIFORM
        if method.startswith(BY_LAYER):
            return cuts.by_layer(self.find_counted_entries(), len(self.classes), pp * vp)
        if vp > 1 or len(self.classes) < pp:
            return None
        if method == UNIFORM:
            return cuts.uniform(len(self.classes), pp)
        return self._parse_boundaries(pp)

    def find_counted_entries(self) -> list[int]:
        """A `layer:` method counts the entries whose class name holds one of its words."""
        words = self.settings.method.removeprefix(BY_LAYER).lower().split("|")
        if self.config.get(self.pipe_class.counts_mtp_with):
            words.append(self.pipe_class.mtp_class.lower())

        def is_counted(class_name: str) -> bool:
            return any(word and word in class_name.lower() for word in words)

        if not is_counted(self.pipe_class.block_class):
            return []
        return [entry for entry, class_name in enumerate(self.classes) if is_counted(class_name)]

    def _parse_boundaries(self, pp: int) -> Cuts | None:
        text = self.settings.method.strip()
        words = text.removeprefix("[").removesuffix("]").rstrip(", ").split(",")
        are_numbers = all(word.strip().isdecimal() and len(word) < 20 for word in words)
        if not text.startswith("[") or not are_numbers:
            return None
        bounds = [int(word) for word in words]
        if len(bounds) == pp:
            bounds.append(len(self.classes))
        covers_all = bounds[0] == 0 and bounds[-1] == len(self.classes)
        rises = all(low < high for low, high in pairwise(bounds))
        return tuple(bounds) if len(bounds) == pp + 1 and covers_all and rises else None


def count_loose_mtp_tensors(layer: Layer) -> int:
    return sum(_IN_LOOSE_MTP_KEYS in parameter.key for parameter in layer.parameters)

"""This module lists the entries of a library's Pipe model, and works out where it cuts them.

A *Pipe model* is a library's pipeline version of a model class. It gives Paddle a list of *entries*
and a `seg_method`, by which Paddle cuts that list into stages. The method is `uniform`, or `layer:`
and the classes to count, or a list of boundaries. The *cuts* are the first entry of each (virtual)
stage and then the number of entries, such as (0, 3, 6). The *blocks* are the transformer layers.
*Empty layers* are entries without parameters, which a job adds to balance its stages.

A Pipe model saves under the unpipelined model's keys. Those keys show neither the empty layers nor
the place of the multi-token prediction (MTP) layers, though both move the cuts. A `Layer` holds one
entry's parameters, but its *index* is inferred from the keys, and may differ from the entry number.
Most MTP layers are saved as further blocks. ERNIE's are *loose*: their keys belong to no block.

A *family* describes an architecture, and `family.build` is how the job's library builds it. A job's
settings are wrapped with how they are known, so they are read through `.value`. A `PipeClass`
describes a Pipe model. Its `method_setting` and `*_key` fields are config keys, or "" if it has no
such setting.
"""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from itertools import pairwise

from ..conventions import cuts
from ..conventions.config import Config, flatten_text_config, read_whole_number
from ..errors import InputError
from ..model.job import Cuts, Job
from ..model.model import Adapter, Layer, Model
from .catalog import load_job_family, load_libraries
from .family import MTP_ONLY_SUBLAYERS
from .schema import PipeClass

UNIFORM = "uniform"
BY_LAYER = "layer:"
_EMPTY_CLASS = "EmptyLayer"
# This stands for the class of an entry that no method counts, such as the embedding.
_UNCOUNTED_CLASS = ""
_MAX_EMPTY_LAYERS = 1_000
# `int` raises an error for a very long run of digits, so longer numbers are not parsed.
_MAX_DIGITS = 19
_LOOSE_MTP_MARK = ".mtp_"


@dataclass(frozen=True)
class PipeSettings:
    """These are the settings that a job gives its Pipe model."""

    method: str
    """This is the seg_method. Boundaries are text too, such as "[0,3,6]"."""
    empty_in_head: int = 0
    """This many empty layers stand before the blocks. "Head" means leading, not output layer."""
    empty_in_tail: int = 0
    """This many empty layers stand after the blocks."""


def find_pipe_class(model: Model, job: Job) -> PipeClass | None:
    """Returns the description of the job's Pipe model, or None if the job does not use one."""
    library = load_libraries().get(job.library.value)
    # Pipeline keys, such as `3.mlp.up_proj.weight`, show that no Pipe model saved the checkpoint.
    if library is None or library.pipe_class is None or model.has_pipeline_keys:
        return None
    family = load_job_family(model, job)
    if family is None:
        return library.pipe_class
    # The family's YAML file may describe its own Pipe model. Otherwise it overrides only the
    # class names in the library's.
    if family.file.pipe_class:
        return family.file.pipe_class
    return dataclasses.replace(
        library.pipe_class,
        block_class=family.build.block_class or library.pipe_class.block_class,
        mtp_class=family.build.mtp_class or library.pipe_class.mtp_class,
    )


def sort_in_pipe_order(model: Model, job: Job) -> Model:
    """Returns the model with its layers in the order in which the job's Pipe model builds them.

    That order decides their tensor names, and which sharding rank holds their optimizer state.
    """
    pipe_class = find_pipe_class(model, job)
    # A job with pp = 1 builds the unpipelined model. Files of whole tensors are not tied to ranks,
    # and are loaded by key, so any order will do for them.
    if pipe_class is None or job.pp.value == 1 or job.files.has_whole_tensors:
        return model
    entries = PipeEntries(model, job, pipe_class, PipeSettings(pipe_class.method))
    if not entries.mtp_blocks:  # Only MTP blocks may be built in another order than their keys'.
        return model
    return model.replace_layers(sorted(model.layers, key=entries.find_layer_entry))


def find_blocks_after_norm(model: Model, job: Job) -> list[int]:
    """Returns the indexes of the MTP blocks, if the Pipe model builds them after the final norm.

    Their indexes come before the norm's, though their stage may come after it. Whoever infers the
    cuts must leave them out, or the stages would seem to go backwards, as they do with vp > 1.
    """
    pipe_class = find_pipe_class(model, job)
    if pipe_class is None:
        return []
    kinds = pipe_class.after_blocks
    if "mtp" not in kinds or "norm" not in kinds or kinds.index("mtp") < kinds.index("norm"):
        return []
    return PipeEntries(model, job, pipe_class, PipeSettings(pipe_class.method)).mtp_blocks


def read_pipe_settings(model: Model, job: Job, pipe_class: PipeClass) -> PipeSettings:
    """Returns the settings in the model's config, with the defaults for those that it lacks."""
    config = flatten_text_config(model.config or {})
    family = load_job_family(model, job)
    configured_method = config.get(pipe_class.method_setting)
    if isinstance(configured_method, str):
        method = configured_method
    elif configured_method is not None:
        method = _dump_compact_json(configured_method)
    elif pipe_class.method_setting and family and family.build.seg_method:
        # The family overrides the default only where the Pipe model's method is configurable.
        method = family.build.seg_method
    else:
        method = pipe_class.method
    return PipeSettings(
        method,
        empty_in_head=count_leading_empty_layers(model, job, pipe_class),
        empty_in_tail=_read_layer_count(config, pipe_class.trailing_empty_layers_key),
    )


def overrule_pipe_settings(
    settings: PipeSettings, arguments: dict[str, str | int], pipe_class: PipeClass
) -> PipeSettings:
    """Returns the settings with the method and the trailing empty layers of a job's arguments.

    The leading empty layers stay, since they show in the keys.
    """
    method = str(arguments.get(pipe_class.method_setting, settings.method))
    empty_in_tail = settings.empty_in_tail
    if pipe_class.trailing_empty_layers_key in arguments:
        empty_in_tail = _read_layer_count(arguments, pipe_class.trailing_empty_layers_key)
    return PipeSettings(method, empty_in_head=settings.empty_in_head, empty_in_tail=empty_in_tail)


def count_leading_empty_layers(model: Model, job: Job, pipe_class: PipeClass) -> int:
    """Returns how many empty layers stand before the blocks.

    Such layers use up block numbers: after two of them, the first saved block is `layers.2`. The
    keys are trusted before the config, since the library saves its config without this setting.
    """
    if not pipe_class.leading_empty_layers_key:
        return 0
    skipped_count = _count_skipped_block_numbers(model, job)
    if skipped_count > 0:
        return skipped_count
    return _read_layer_count(
        flatten_text_config(model.config or {}), pipe_class.leading_empty_layers_key
    )


def spell_pipe_settings(settings: PipeSettings, pipe_class: PipeClass) -> dict[str, str | int]:
    """Returns the settings under the library's config keys, omitting any that it has no key for."""
    value_by_key: dict[str, str | int] = {
        pipe_class.method_setting: settings.method,
        pipe_class.leading_empty_layers_key: settings.empty_in_head,
        pipe_class.trailing_empty_layers_key: settings.empty_in_tail,
    }
    return {key: value for key, value in value_by_key.items() if key}


def spell_boundaries(bounds: Cuts) -> str:
    """Returns cuts as a seg_method, which lists the first entry of each stage."""
    return _dump_compact_json(bounds[:-1])


def count_loose_mtp_tensors(layer: Layer) -> int:
    return len([parameter for parameter in layer.parameters if _LOOSE_MTP_MARK in parameter.key])


def _is_outside_blocks(layer: Layer) -> bool:
    """Only a block's Layer has a key prefix, such as `model.layers.3.`."""
    return not layer.prefix


def _dump_compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _parse_number_list(text: str) -> list[int] | None:
    """Returns the numbers of a text such as "[0, 3, 6]", or None if it is no such list."""
    text = text.strip()
    if not text.startswith("["):
        return None
    words = text.removeprefix("[").removesuffix("]").rstrip(", ").split(",")
    if not all(word.strip().isdecimal() and len(word) <= _MAX_DIGITS for word in words):
        return None
    return [int(word) for word in words]


def _read_layer_count(config: Config, key: str) -> int:
    """Returns a setting that counts extra layers, and is 0 if the config leaves it out."""
    count = config.get(key) or 0
    is_digits = str(count).isdecimal() and len(str(count)) <= _MAX_DIGITS
    is_whole_number = isinstance(count, int) or is_digits
    if not is_whole_number or not 0 <= int(count) <= _MAX_EMPTY_LAYERS:
        raise InputError(
            f"the config's {key} is {count!r}: expected a whole number "
            f"from 0 to {_MAX_EMPTY_LAYERS:,}"
        )
    return int(count)


def _count_skipped_block_numbers(model: Model, job: Job) -> int:
    """Returns how many of the blocks' numbers the empty layers in front of them have taken."""
    saved_indexes = {layer.index for layer in model.layers}
    first_saved_number = 0
    # A block's number is the 2 of `layers.2`. Its layer's index also counts the layers before the
    # blocks, such as the embedding. Neither need be its entry number in the Pipe model.
    for block_number, layer_index in enumerate(job.pipeline.blocks.value):
        if layer_index in saved_indexes:
            first_saved_number = block_number
            break
    if not isinstance(model, Adapter):
        return first_saved_number
    # A LoRA need not adapt the first real blocks, so a skipped number does not prove an empty
    # layer. The count is therefore capped at the config's number of leading empty layers. The
    # library adds that number to each block's, so `block_offset_setting` is its config key.
    offset_key = load_libraries()[job.library.value].block_offset_setting
    configured_count = _read_layer_count(flatten_text_config(model.config or {}), offset_key)
    return min(first_saved_number, configured_count)


class PipeEntries:
    """This is the list that a Pipe model with these settings gives to Paddle's PipelineLayer.

    The job says which of the model's layers are blocks, and how many other layers there are.
    """

    def __init__(
        self, model: Model, job: Job, pipe_class: PipeClass, settings: PipeSettings
    ) -> None:
        self.model = model
        self.pipe_class = pipe_class
        self.settings = settings
        self.config = flatten_text_config(model.config or {})
        self.classes: list[str] = []
        """This has the class name of each entry, in order. Its length is the number of entries."""
        self.entry_by_index: dict[int, int] = {}
        """This gives the entry for the index of each of the model's layers."""
        self.loose_mtp_entry: int | None = None
        """This is the one entry of all the loose MTP tensors, if there are any."""

        all_blocks = job.pipeline.blocks.value
        real_blocks = all_blocks
        if pipe_class.leading_empty_layers_key:
            real_blocks = all_blocks[_count_skipped_block_numbers(model, job) :]
        self.mtp_blocks = self._find_mtp_blocks(real_blocks)
        """These are the indexes of the blocks that are MTP layers."""
        self.blocks = [index for index in real_blocks if index not in self.mtp_blocks]
        """These are the indexes of the other blocks."""

        # The job's `entry_count` is inferred from the keys, so it counts the layers' indexes. The
        # Pipe model's own list, which is built here, may have another length.
        index_count = job.pipeline.entry_count.value
        first_block = min(all_blocks, default=index_count)
        last_block = max(all_blocks, default=index_count)
        self._append_all_entries(range(first_block), range(last_block + 1, index_count))

    def _find_mtp_blocks(self, blocks: tuple[int, ...]) -> list[int]:
        mtp_indexes = set()
        for layer in self.model.layers:
            if any(parameter.key.startswith(MTP_ONLY_SUBLAYERS) for parameter in layer.parameters):
                mtp_indexes.add(layer.index)
        if isinstance(self.model, Adapter):
            # A LoRA need not adapt `eh_proj`, but the config shows where the ordinary blocks end.
            ordinary_count = read_whole_number(self.config, "num_hidden_layers") or len(blocks)
            mtp_indexes.update(blocks[ordinary_count:])
        return [index for index in blocks if index in mtp_indexes]

    def _append_all_entries(self, indexes_before: range, indexes_after: range) -> None:
        """Fills the list, given the indexes of the layers before and after the blocks."""
        # The last layer is assumed to be the output layer, and the others the final norm.
        norm_indexes = indexes_after[:-1]
        output_indexes = indexes_after[-1:]

        self._append_layers(indexes_before, _UNCOUNTED_CLASS)
        self.classes += [_EMPTY_CLASS] * self.settings.empty_in_head
        self._append_layers(self.blocks, self.pipe_class.block_class)
        for kind in self.pipe_class.after_blocks:
            if kind == "empty":
                self.classes += [_EMPTY_CLASS] * self._count_empty_in_tail()
            elif kind == "mtp":
                self._append_mtp_layers()
            else:  # The kind is "norm".
                self._append_layers(norm_indexes, _UNCOUNTED_CLASS)
        self._append_layers(output_indexes, _UNCOUNTED_CLASS)
        # A model that builds no MTP layers ignores their tensors, so they go with the last entry.
        for index in self.mtp_blocks:
            self.entry_by_index.setdefault(index, len(self.classes) - 1)

    def _append_layers(self, indexes: range | list[int], class_name: str) -> None:
        for index in indexes:
            self.entry_by_index[index] = len(self.classes)
            self.classes.append(class_name)

    def _append_mtp_layers(self) -> None:
        if not self.pipe_class.mtp_class:
            return
        self._append_layers(self.mtp_blocks, self.pipe_class.mtp_class)
        outer_layers = [layer for layer in self.model.layers if _is_outside_blocks(layer)]
        if any(count_loose_mtp_tensors(layer) > 0 for layer in outer_layers):
            self.loose_mtp_entry = len(self.classes)
            self.classes.append(self.pipe_class.mtp_class)

    def _count_empty_in_tail(self) -> int:
        """Returns the empty layers after the blocks, less any whose places the MTP layers take."""
        # Some Pipe models build one trailing empty layer fewer for each loose MTP layer.
        if self.pipe_class.mtp_takes_empty_places and self.loose_mtp_entry is not None:
            mtp_count = _read_layer_count(self.config, "num_nextn_predict_layers")
            return max(0, self.settings.empty_in_tail - mtp_count)
        return self.settings.empty_in_tail

    def find_layer_entry(self, layer: Layer) -> int:
        """Returns the entry of one of the model's layers, or the last entry if it has none."""
        if self.loose_mtp_entry is not None and _is_outside_blocks(layer):
            is_all_mtp = count_loose_mtp_tensors(layer) == len(layer.parameters)
            if is_all_mtp:
                return self.loose_mtp_entry
        return self.entry_by_index.get(layer.index, len(self.classes) - 1)

    def find_stages(self, bounds: Cuts, pp: int) -> list[int]:
        """Returns the stage of each of the model's layers under these cuts."""
        entries = [self.find_layer_entry(layer) for layer in self.model.layers]
        return [cuts.find_entry_stage(bounds, entry, pp) for entry in entries]

    def falls_back_to_uniform(self, pp: int) -> bool:
        """Returns whether the Pipe model gives up its default method at this degree."""
        # Some Pipe models cut uniformly unless pp divides their blocks, or blocks and empty layers.
        # The field lists which kinds of entry are counted: "blocks", "empty", or none for no rule.
        counted_kinds = self.pipe_class.uniform_unless_pp_divides
        uses_default_method = self.settings.method == self.pipe_class.method
        if not counted_kinds or not uses_default_method:
            return False
        count = len(self.blocks)
        if "empty" in counted_kinds:
            count += self.settings.empty_in_tail
        return count % pp != 0

    def cut(self, pp: int, vp: int) -> Cuts | None:
        """Returns the cuts at these degrees, or None if the model cannot be built at them."""
        method = self.settings.method
        if self.falls_back_to_uniform(pp):
            method = UNIFORM
        entry_count = len(self.classes)
        if method.startswith(BY_LAYER):
            return cuts.cut_by_layer(self.find_counted_entries(), entry_count, pp * vp)
        # Only a `layer:` method can make virtual stages.
        if vp > 1 or entry_count < pp:
            return None
        if method == UNIFORM:
            return cuts.cut_uniformly(entry_count, pp)
        return self._parse_boundaries(pp)

    def find_counted_entries(self) -> list[int]:
        """Returns the entries that a `layer:` method counts.

        The method lists words with | between them, and counts a class whose name contains one.
        If it does not count the blocks' class, the result is empty.
        """
        words = self.settings.method.removeprefix(BY_LAYER).lower().split("|")
        # `counts_mtp_with` is the config flag, if any, that makes the method count MTP layers too.
        if self.config.get(self.pipe_class.counts_mtp_with):
            words.append(self.pipe_class.mtp_class.lower())

        def is_counted(class_name: str) -> bool:
            return any(word in class_name.lower() for word in words if word)

        if not is_counted(self.pipe_class.block_class):
            return []
        return [entry for entry, class_name in enumerate(self.classes) if is_counted(class_name)]

    def _parse_boundaries(self, pp: int) -> Cuts | None:
        """Returns the cuts of a method such as "[0,3,6]", or None if it does not make pp stages."""
        bounds = _parse_number_list(self.settings.method)
        if bounds is None:
            return None
        entry_count = len(self.classes)
        if len(bounds) == pp:  # The end of the last stage may be left out.
            bounds.append(entry_count)
        covers_all_entries = bounds[0] == 0 and bounds[-1] == entry_count
        has_empty_stage = any(start >= stop for start, stop in pairwise(bounds))
        if len(bounds) != pp + 1 or not covers_all_entries or has_empty_stage:
            return None
        return tuple(bounds)

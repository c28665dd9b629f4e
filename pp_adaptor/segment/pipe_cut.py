"""Cuts a model into stages as the Pipe class of the target job's library does."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.config import of_the_text, with_setting
from ..errors import InputError, either
from ..evidence.cuts import parse_boundaries, parse_method
from ..evidence.pipe_settings import gives_stages, infer_settings
from ..families.catalog import libraries
from ..families.pipe_entries import (
    BY_LAYER,
    UNIFORM,
    PipeEntries,
    PipeSettings,
    count_loose_mtp_tensors,
    read_settings,
    spell_boundaries,
    spell_settings,
)
from ..families.schema import PipeClass
from ..model.facts import Doubt, proved
from ..model.job import Cuts, Job
from ..model.model import Model
from ..model.notes import Notes


@dataclass(frozen=True)
class PipeCut:
    entries: PipeEntries
    bounds: Cuts

    @property
    def settings(self) -> dict[str, str | int]:
        """What the job must tell its Pipe class, in the library's words."""
        return spell_settings(self.entries.settings, self.entries.pipe_class)

    def place_layers(self, model: Model, pp: int) -> Model:
        stages = self.entries.find_stages(self.bounds, pp)
        return model.replace_layers(
            replace(layer, stage=stage) for layer, stage in zip(model.layers, stages)
        )

    def number_layers(self, model: Model, job: Job) -> tuple[Model, Job]:
        """Gives each layer the index of its entry, so that a report counts as the job does."""
        numbers = self.entries.entry_by_index
        layers = (replace(layer, index=self.entries.entry_of(layer)) for layer in model.layers)
        blocks = tuple(numbers[index] for index in job.pipeline.blocks.value if index in numbers)
        job = job.replace_pipeline(
            entry_count=replace(job.pipeline.entry_count, value=self.bounds[-1]),
            blocks=replace(job.pipeline.blocks, value=blocks),
            cuts=proved(self.bounds),
        )
        return model.replace_layers(layers), job


class PipeCutter:
    def __init__(
        self, model: Model, source: Job, target: Job, pipe_class: PipeClass, notes: Notes
    ) -> None:
        """`model` is on the source's stages."""
        self.model = model
        self.source = source
        self.pipe_class = pipe_class
        self.notes = notes
        self.pp = target.pp.value
        self.vp = target.vp.value
        self.title = libraries()[target.library.value].title
        self.configured = read_settings(model, replace(source, library=target.library), pipe_class)

    def describe_source(self) -> PipeCut | None:
        """Returns the cut that gives the source's own stages, if the class can make it."""
        settings = infer_settings(self.model, self.source, self.pipe_class)
        if settings is None and self.pipe_class.method_setting:
            entries = self._list_entries(self.configured)
            places = [(entries.entry_of(layer), layer.stage) for layer in self.model.layers]
            bounds = cuts.observed(places, self.pp, len(entries.classes))
            settings = dataclasses.replace(self.configured, method=spell_boundaries(bounds))
        return self.try_settings(settings) if settings else None

    def config_overrules_source(self) -> bool:
        """Whether the config asks for empty layers, and for other stages than the source has."""
        entries = self._list_entries(self.configured)
        if not self.configured.empty_in_tail or entries.cut(self.pp, self.vp) is None:
            return False
        return not gives_stages(entries, self.pp, self.vp)

    def cut(self, told: str | None, learns_from_source: bool) -> PipeCut:
        """`told` is the value of --segment_method."""
        settings = self.configured
        if learns_from_source:
            settings = self._learn_from_source(is_method_told=told is not None)
        pipe_cut = self._cut_as_told(told, settings) if told else self._cut_as_set(settings)
        if not self._is_by_layer(pipe_cut):
            self.notes.rely_on(self.source.pipeline.entry_count)
        self._refuse_parted_mtp(pipe_cut)
        self._doubt_early_norm(pipe_cut)
        return pipe_cut

    def with_settings_in_config(self, model: Model, pipe_cut: PipeCut) -> Model:
        """Corrects a config from which the job would build other stages than the target's."""
        config = model.config
        if config is None or self._has_same_stages(self.try_settings(self.configured), pipe_cut):
            return model
        stated = of_the_text(config)
        defaults = spell_settings(PipeSettings(self.pipe_class.method), self.pipe_class)
        for name, value in pipe_cut.settings.items():
            if value != stated.get(name, defaults[name]):
                config = with_setting(config, name, value)
        return replace(model, config=config)

    def try_settings(self, settings: PipeSettings) -> PipeCut | None:
        entries = self._list_entries(settings)
        bounds = entries.cut(self.pp, self.vp)
        return PipeCut(entries, bounds) if bounds else None

    def _list_entries(self, settings: PipeSettings) -> PipeEntries:
        return PipeEntries(self.model, self.source, self.pipe_class, settings)

    def _is_by_layer(self, pipe_cut: PipeCut) -> bool:
        entries = pipe_cut.entries
        return entries.settings.method.startswith(BY_LAYER) and not entries.falls_back(self.pp)

    def _has_same_stages(self, first: PipeCut | None, second: PipeCut) -> bool:
        if first is None:
            return False
        stages = first.entries.find_stages(first.bounds, self.pp)
        return stages == second.entries.find_stages(second.bounds, self.pp)

    def _spell(self, settings: PipeSettings) -> str:
        spelled = spell_settings(settings, self.pipe_class)
        return " and ".join(f"{name}={value!r}" for name, value in spelled.items() if value)

    def _learn_from_source(self, is_method_told: bool) -> PipeSettings:
        inferred = infer_settings(self.model, self.source, self.pipe_class)
        if inferred is None:
            if not is_method_told and not self.configured.empty_in_tail:
                text = f"the job cuts as {self.title}'s Pipe models do, though the source's did not"
                remedy = "If not, pass its method or its boundaries as --segment_method."
                self.notes.assume(Doubt(text, remedy))
            return self.configured
        if is_method_told:
            inferred = dataclasses.replace(inferred, method=self.configured.method)
        if inferred != self.configured:
            text = f"the job has {self._spell(inferred)}, as the source's stages suggest"
            remedy = "If not, pass a --config with the job's values, or its --segment_method."
            self.notes.assume(Doubt(text, remedy))
        return inferred

    def _cut_as_set(self, settings: PipeSettings) -> PipeCut:
        """Settings that suited the old degrees may not suit the new. The defaults then serve."""
        usual = dataclasses.replace(settings, method=self.pipe_class.method)
        candidates = [settings, usual, dataclasses.replace(usual, empty_in_tail=0)]
        pipe_cut = next(filter(None, map(self.try_settings, candidates)), None)
        if pipe_cut is None:
            raise InputError(self.explain_refusal(usual))
        if pipe_cut.entries.settings != settings:
            self.notes.add_notice(
                f"warning: {self.title} cannot build pp={self.pp} × vp={self.vp} stages with "
                f"{self._spell(settings)}, so the target is cut for other settings"
            )
        if pipe_cut.entries.falls_back(self.pp):
            count = len(pipe_cut.entries.blocks) + pipe_cut.entries.settings.empty_in_tail
            self.notes.add_notice(
                f"pp={self.pp} does not divide {count} layers, "
                "so the cut is uniform, as the Pipe models make it"
            )
        return pipe_cut

    def _cut_as_told(self, told: str, settings: PipeSettings) -> PipeCut:
        if parse_method(told) == "layer":
            pipe_cut = self._cut_by_layer(settings)
        else:
            method = self._spell_method(told, self._list_entries(settings))
            entries = self._list_entries(dataclasses.replace(settings, method=method))
            bounds = entries.cut(self.pp, self.vp)
            if bounds is None:
                raise InputError(
                    f"--segment_method {told} does not cut {len(entries.classes)} entries into "
                    f"pp={self.pp} stages\nChoose other boundaries, or a smaller --dst_pp."
                )
            pipe_cut = PipeCut(entries, bounds)
        is_own_cut = self._has_same_stages(self.try_settings(settings), pipe_cut)
        has_own_method = pipe_cut.entries.settings.method == settings.method
        if not (self.pipe_class.method_setting or is_own_cut or has_own_method):
            self.notes.add_notice(
                f"warning: {self.title}'s Pipe models have no setting for the cut, and would cut "
                "elsewhere\nLeave out --segment_method, or change the model's class to pass "
                f"seg_method={list(pipe_cut.bounds[:-1])}."
            )
        return pipe_cut

    def _cut_by_layer(self, settings: PipeSettings) -> PipeCut:
        blocks_alone = BY_LAYER + self.pipe_class.block_class
        for method in (settings.method, self.pipe_class.method, blocks_alone):
            pipe_cut = self.try_settings(dataclasses.replace(settings, method=method))
            if pipe_cut and self._is_by_layer(pipe_cut):
                return pipe_cut
        usual = dataclasses.replace(settings, method=self.pipe_class.method)
        refusal = self.explain_refusal(usual)
        if self.try_settings(usual):
            refusal += "\nOr leave out --segment_method, and the cut is uniform."
        raise InputError(refusal)

    def _spell_method(self, told: str, entries: PipeEntries) -> str:
        if self.vp > 1:
            raise InputError(
                f"with vp={self.vp} Paddle can only cut by layer\n"
                "Pass --dst_vp 1, or leave out --segment_method."
            )
        count = len(entries.classes)
        if parse_method(told) == "uniform" or count < self.pp:
            return UNIFORM
        if str(told).strip().lower() != "balanced":
            return spell_boundaries(parse_boundaries(str(told), count, self.pp))
        weights = [0] * count
        for layer in self.model.layers:
            weights[entries.entry_of(layer)] += sum(p.nbytes for p in layer.parameters)
        return spell_boundaries(cuts.balanced(weights, self.pp))

    def explain_refusal(self, settings: PipeSettings) -> str:
        entries = self._list_entries(settings)
        count = len(entries.find_counted_entries())
        layers = f"{count} transformer layers"
        if count != len(entries.blocks):
            layers = f"{count} layers, of which {len(entries.blocks)} are transformer layers,"
        lines = [f"{layers} cannot be divided over pp={self.pp} × vp={self.vp} stages"]
        least_pp = 1 if self.vp == 1 else 2
        fitting = [
            pp
            for pp in range(least_pp, count + 1)
            if entries.cut(pp, self.vp) and not entries.falls_back(pp)
        ]
        choices = [f"--dst_pp {either(fitting)}"] if fitting else []
        fitting_vp = [vp for vp in range(1, count + 1) if entries.cut(self.pp, vp)]
        if fitting_vp and self.vp > 1:
            choices.append(f"--dst_vp {either(fitting_vp)}")
        if choices:
            lines.append(f"Choose {', or '.join(choices)}.")
        tail = settings.empty_in_tail + -count % (self.pp * self.vp)
        padded = dataclasses.replace(settings, empty_in_tail=tail)
        if self.pipe_class.tail_setting and self.try_settings(padded):
            lines.append(
                f"To pad the pipeline, pass a --config with {self.pipe_class.tail_setting}: {tail}."
            )
        return "\n".join(lines)

    def _doubt_early_norm(self, pipe_cut: PipeCut) -> None:
        """PaddleFleet can build the norm on either side of its last empty layers."""
        order = self.pipe_class.after_blocks
        if order[-1] != "empty" or not pipe_cut.entries.settings.empty_in_tail:
            return
        stages = pipe_cut.entries.find_stages(pipe_cut.bounds, self.pp)
        last_block = max(self.source.pipeline.blocks.value)
        for layer, stage in zip(self.model.layers, stages):
            if layer.index > last_block and stage != self.pp - 1:
                text = f"{self.title} builds the final norm before the empty layers of the tail"
                remedy = "If not, pass --like with a checkpoint of the job, or --dst_layout flex."
                self.notes.assume(Doubt(text, remedy))

    def _refuse_parted_mtp(self, pipe_cut: PipeCut) -> None:
        """ERNIE's MTP tensors are read as one layer with the final norm, and move with it."""
        mtp_entry = pipe_cut.entries.loose_mtp_entry
        if mtp_entry is None:
            return
        mtp_stage = cuts.stage_of(pipe_cut.bounds, mtp_entry, self.pp)
        stages = pipe_cut.entries.find_stages(pipe_cut.bounds, self.pp)
        for layer, stage in zip(self.model.layers, stages):
            if stage != mtp_stage and not layer.prefix and count_loose_mtp_tensors(layer):
                raise InputError(
                    f"at pp={self.pp} the MTP layer and the final norm lie on different stages, "
                    "which is not written\nChoose a smaller --dst_pp, or --dst_layout flex."
                )

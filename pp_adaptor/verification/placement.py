"""Checks that each layer of a converted pipeline lies on the stage where its job will build it.

A pipeline is a list of entries, most of which are the model's repeated blocks. A job cuts it into
pp × vp chunks: uniformly, by layer (with equally many blocks in each), or at given boundaries.
The target's manifest records the cuts, which are each chunk's first entry and then the number of
entries: [0, 3, 7] cuts seven entries into two chunks. The files must agree with those cuts, and the
cuts with the method of the job. The manifest's `request` has the options of the conversion, and is
None if an early release wrote the manifest. Its `facts` record what the files cannot show, such as
the method.

Pipeline keys, such as `3.linear.weight`, show each layer's entry. A library's Trainer saves the
plain model's keys instead, and its model has rules of its own for the cuts.

A job's fields are inferred from its checkpoint, and each keeps its result in `.value`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..conventions.keys import MAX_ENTRIES
from ..errors import list_some
from ..extract import Extraction
from ..formats.manifest import MANIFEST, Manifest
from ..formats.number_lists import parse_numbers
from ..model import steps
from ..model.model import LOSS_INDEX, Layer
from ..model.steps import find_step
from .findings import Findings
from .pipeline_cuts import (
    chunk_at_boundaries,
    chunk_by_layer,
    chunk_uniformly,
    list_stages_of_chunks,
)
from .trainer_cuts import CUT_SETTINGS, predict_trainer_stages


def check_placement(target: Extraction, source: Extraction | None, findings: Findings) -> None:
    """Records a difference if the target's job would build some layer on another stage.

    `source` is the checkpoint that the target was converted from, if that is at hand.
    """
    manifest = target.manifest
    if manifest is None or manifest.degrees.get("pp", 1) == 1:
        return
    pp = manifest.degrees["pp"]
    vp = manifest.degrees.get("vp", 1)
    if not _are_cuts_well_formed(manifest.cuts, pp * vp):
        findings.differ(f"{MANIFEST}: the cuts {list(manifest.cuts)} are not of pp={pp} × vp={vp}")
        return
    check = _PlacementCheck(target, manifest, pp, vp, findings)
    check.compare_files_with_claim()
    if find_step(manifest.list_steps(), steps.FillExample):
        return  # The cuts were copied from the target job (--like or --model), not computed.
    if manifest.request and manifest.request.segment_method:
        check.compare_with_requested_method(manifest.request.segment_method)
    elif not check.may_have_kept_cuts():
        check.compare_with_default_method(source)
    elif source and manifest.request:
        # Only `request` proves that the user did not ask for other cuts than the source's.
        check.compare_with_source(source)


def _are_cuts_well_formed(cuts: Sequence[int], chunk_count: int) -> bool:
    if len(cuts) != chunk_count + 1:
        return False
    entry_count = cuts[-1]
    return 0 < entry_count <= MAX_ENTRIES


def _list_unshared_layers(checkpoint: Extraction) -> list[Layer]:
    """Returns the layers but for the shared ones and the loss, whose keys show no entry."""
    layers = checkpoint.model.layers
    return [layer for layer in layers if not layer.shared_name and layer.index != LOSS_INDEX]


def _select_stages(stages: Mapping[int, int], indexes: Sequence[int]) -> dict[int, int]:
    return {index: stages[index] for index in indexes if index in stages}


@dataclass
class _PlacementCheck:
    """This check compares the cuts that a manifest claims with the files and with a method."""

    target: Extraction
    manifest: Manifest
    pp: int
    vp: int
    findings: Findings

    def __post_init__(self) -> None:
        self.cuts = list(self.manifest.cuts)
        self.entry_count = self.cuts[-1]
        self.claimed_chunks = chunk_at_boundaries(self.entry_count, self.cuts[:-1])
        self.has_pipeline_keys = self.target.model.has_pipeline_keys
        self.has_stage_files = self.target.job.files.is_per_rank
        self.is_for_trainer = self.target.job.layout == "trainer"

    def compare_files_with_claim(self) -> None:
        """Records a difference if the keys or the files are not cut as the manifest says."""
        job = self.target.job
        # With virtual stages, a key begins with the index of its chunk's first entry.
        if self.has_pipeline_keys and job.vp.value > 1:
            starts = list(job.pipeline.cuts.value[:-1])
            if starts != self.cuts[:-1]:
                self.findings.differ(
                    f"the target's chunks start at entries {starts}, "
                    f"but its manifest says {self.cuts[:-1]}"
                )
        if not self.has_stage_files:
            return
        stages = self._find_stages(self.claimed_chunks)
        # Plain keys do not show a job's padding layers, which have no weights but may shift the
        # entries after the blocks. So only the decoder blocks are compared.
        if not self.has_pipeline_keys:
            stages = _select_stages(stages, self._list_decoders())
        self._compare_stages(stages, f"the manifest's cuts {self.cuts} put")

    def compare_with_requested_method(self, requested: str) -> None:
        """Records a difference if the cuts are not those that --segment_method asked for."""
        method = requested.strip().lower()
        if method == "balanced":  # The job is given these boundaries, so any would load.
            return
        if method == "uniform":
            is_obeyed = self._is_cut_uniformly()
            if self.is_for_trainer:
                self._compare_with_trainer(is_uniform=True)
        elif method.startswith("layer"):
            is_obeyed = self._is_cut_by_layer()
        else:
            boundaries = parse_numbers(method, "segment_method")
            is_obeyed = boundaries[: self.pp] == self.cuts[:-1]
        if not is_obeyed:
            self.findings.differ(
                f"--segment_method {requested} was asked for, "
                f"but Paddle does not cut at {self.cuts} that way"
            )

    def may_have_kept_cuts(self) -> bool:
        """Tells whether the conversion may have left pp and vp alone, and with them the cuts."""
        degrees = self.manifest.source.get("degrees")
        if not isinstance(degrees, dict):
            return True
        has_stage_files = self.manifest.source.get("layout") in ("fleet", "trainer")
        has_same_degrees = degrees.get("pp") == self.pp and degrees.get("vp") == self.vp
        return has_stage_files and has_same_degrees

    def compare_with_source(self, source: Extraction) -> None:
        """Records a difference if a layer has moved, although the cuts were to be kept."""
        if source.model.has_pipeline_keys != self.has_pipeline_keys:
            self.compare_with_default_method(source)
            return
        if find_step(self.manifest.list_steps(), steps.ApplyRules):
            return  # Rules may drop or renumber layers.
        if self.is_for_trainer and self._is_cut_as_trainer():
            return  # A Trainer cuts as the target's config says, wherever the source was cut.
        if not self.has_stage_files:
            return
        stages = {layer.index: layer.stage for layer in _list_unshared_layers(source)}
        # Plain keys number only the blocks, so other layers' indexes may differ between the sides.
        if not self.has_pipeline_keys:
            blocks = source.job.pipeline.blocks.value
            if blocks != self.target.job.pipeline.blocks.value:
                return
            stages = _select_stages(stages, blocks)
        self._compare_stages(stages, "the source, whose cuts were to be kept, has")

    def compare_with_default_method(self, source: Extraction | None) -> None:
        """Records a difference if the job would cut elsewhere. No --segment_method was given."""
        if self.is_for_trainer:
            # Only `request` proves that the user did not choose the cuts. Without it, they are
            # checked only if they look like an early release's own choice.
            if self.manifest.request or self._has_ignored_cut_settings():
                self._compare_with_trainer()
            return
        # Outside the Trainer's layout, the method is checked only if the keys show the entries.
        if self.has_pipeline_keys and not self._may_follow_recorded_method(source):
            method = self.manifest.facts.method or "layer"
            self.findings.differ(
                f"the target is meant for a job whose cut is {method}, "
                f"but Paddle does not cut at {self.cuts} that way"
            )

    def _may_follow_recorded_method(self, source: Extraction | None) -> bool:
        """Returns False only if the manifest's method provably does not give its cuts."""
        method = self.manifest.facts.method
        if method is None and self.manifest.request is None:
            return True  # Version 0.1.0 did not record the method, so it may have been any.
        if method == "uniform":
            return self._is_cut_uniformly()
        # Explicit boundaries may be anywhere. And a cut by layer cannot be ruled out without the
        # source, which shows what other entries the job may count as blocks.
        if method == "boundaries" or source is None:
            return True
        # The source's files may fit several choices of which entries are the blocks.
        block_choices = [self._list_blocks(), *source.job.pipeline.blocks.alternatives]
        if any(self._is_cut_by_blocks(blocks) for blocks in block_choices):
            return True
        if source.model.has_pipeline_keys:
            return False
        # A library's model falls back to a uniform cut, or follows its config.
        return self._is_cut_uniformly() or self._is_cut_as_trainer()

    def _has_ignored_cut_settings(self) -> bool:
        """Tells whether the config has settings that move the cuts, and the cuts disregard them.

        A manifest of format 1 does not say whether the user chose the cuts. The release that wrote
        it ignored these settings, and cut by layer, or uniformly if pp did not divide the blocks.
        Cuts of just that shape are taken to be the release's choice, and not the user's.
        """
        config = self.target.model.config or {}
        if not any(config.get(key) for key in CUT_SETTINGS):
            return False
        blocks = self._list_blocks()
        if len(blocks) % self.pp != 0:
            return self._is_cut_uniformly()
        return self._is_cut_by_blocks(blocks)

    def _list_blocks(self) -> tuple[int, ...]:
        """Returns the entries that a cut by layer counts, as the manifest or the files show."""
        # `hints` has values for command-line options, here for --blocks.
        recorded_blocks = self.manifest.facts.hints.get("blocks")
        if recorded_blocks:
            return tuple(parse_numbers(str(recorded_blocks), "blocks"))
        return self.target.job.pipeline.blocks.value

    def _list_decoders(self) -> tuple[int, ...]:
        """Returns the blocks without those for multi-token prediction, which may be built later."""
        config = self.target.model.config or {}
        layer_count = config.get("num_hidden_layers")
        blocks = self.target.job.pipeline.blocks.value
        if isinstance(layer_count, int):
            return blocks[:layer_count]
        return blocks

    def _is_cut_uniformly(self) -> bool:
        return self.claimed_chunks == chunk_uniformly(self.entry_count, self.pp)

    def _is_cut_by_blocks(self, blocks: tuple[int, ...]) -> bool:
        return self.claimed_chunks == chunk_by_layer(self.entry_count, self.pp * self.vp, blocks)

    def _is_cut_by_layer(self) -> bool:
        """Tells whether the cuts are by layer, in any way that the job may count its blocks."""
        if self._is_cut_by_blocks(self._list_blocks()):
            return True
        if self.has_pipeline_keys:
            return False
        # Plain keys may be those of a library's model, which may count only the decoder blocks,
        # or follow its own rules.
        return self._is_cut_by_blocks(self._list_decoders()) or self._is_cut_as_trainer()

    def _is_cut_as_trainer(self) -> bool:
        """Tells whether each decoder block is on the stage where a Trainer's model builds it."""
        predicted = self._predict_trainer_stages()
        if predicted is None:
            return False
        claimed = self._find_stages(self.claimed_chunks)
        return all(claimed.get(index) == predicted.get(index) for index in self._list_decoders())

    def _predict_trainer_stages(self, is_uniform: bool = False) -> dict[int, int] | None:
        library = self.target.job.library.value
        if self.manifest.request and self.manifest.request.dst_library:
            library = self.manifest.request.dst_library.lower()
        return predict_trainer_stages(self.target, library, self.pp, self.vp, is_uniform)

    def _compare_with_trainer(self, is_uniform: bool = False) -> None:
        stages = self._predict_trainer_stages(is_uniform)
        if stages is None:
            self.findings.leave_unchecked("where the Trainer's model cuts its pipeline")
        else:
            self._compare_stages(stages, "the Trainer's model builds")

    def _find_stages(self, chunks: list[int]) -> dict[int, int]:
        """Returns the stage of each entry, given its chunk."""
        # The DualPipeV schedule assigns chunks to stages forwards and then backwards, so it needs
        # exactly two chunks per stage.
        is_dualpipe = self.target.job.pipeline.is_dualpipe.value and self.vp == 2
        stages = list_stages_of_chunks(self.pp, self.vp, is_dualpipe)
        return {index: stages[chunk] for index, chunk in enumerate(chunks)}

    def _compare_stages(self, expected: Mapping[int, int], subject_and_verb: str) -> None:
        """Records the target's layers that are not on the stage that `expected` has for them.

        `subject_and_verb` goes into the message. An example is "the Trainer's model builds".
        """
        misplaced_layers = []
        for layer in _list_unshared_layers(self.target):
            if layer.index in expected and expected[layer.index] != layer.stage:
                misplaced_layers.append(layer)
        if not misplaced_layers:
            return
        first_layer, *other_layers = misplaced_layers
        text = (
            f"the layer {_describe_layer(first_layer)} lies on stage {first_layer.stage}, "
            f"but {subject_and_verb} it on stage {expected[first_layer.index]}"
        )
        if other_layers:
            other_names = [_describe_layer(layer) for layer in other_layers]
            text += f". These are misplaced too: {list_some(other_names)}"
        self.findings.differ(text)


def _describe_layer(layer: Layer) -> str:
    """Returns the prefix of a layer's keys, or its first key if they have no prefix."""
    return layer.prefix.rstrip(".") or layer.parameters[0].key

"""Checks that each layer of a converted pipeline lies on the stage where its job will build it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..conventions.keys import MAX_ENTRIES
from ..errors import some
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
    """`source` is the checkpoint that the target was converted from, if that is at hand."""
    manifest = target.manifest
    if manifest is None or manifest.degrees.get("pp", 1) == 1:
        return
    pp = manifest.degrees["pp"]
    vp = manifest.degrees.get("vp", 1)
    if len(manifest.cuts) != pp * vp + 1 or not 0 < manifest.cuts[-1] <= MAX_ENTRIES:
        findings.differ(f"{MANIFEST}: the cuts {list(manifest.cuts)} are not of pp={pp} × vp={vp}")
        return
    check = _PlacementCheck(target, manifest, pp, vp, findings)
    check.compare_files_with_claim()
    if find_step(manifest.list_steps(), steps.FillExample):
        return  # The target job has shown its own cuts.
    if manifest.request and manifest.request.segment_method:
        check.compare_with_requested_method(manifest.request.segment_method)
    elif not check.may_have_kept_cuts():
        check.compare_with_usual_method(source)
    elif source and manifest.request:
        check.compare_with_source(source)


def _list_own_layers(checkpoint: Extraction) -> list[Layer]:
    """Leaves out the shared layers and the loss layer, whose keys do not show their entries."""
    layers = checkpoint.model.layers
    return [layer for layer in layers if not layer.shared_name and layer.index != LOSS_INDEX]


@dataclass
class _PlacementCheck:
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
        self.is_trainers = self.target.job.layout == "trainer"

    def compare_files_with_claim(self) -> None:
        job = self.target.job
        if self.has_pipeline_keys and job.vp.value > 1:  # Each key starts with its chunk's start.
            starts = list(job.pipeline.cuts.value[:-1])
            if starts != self.cuts[:-1]:
                self.findings.differ(
                    f"the target's chunks start at entries {starts}, "
                    f"but its manifest says {self.cuts[:-1]}"
                )
        if not self.has_stage_files:
            return
        stages = self._find_stages(self.claimed_chunks)
        if not self.has_pipeline_keys:  # Empty layers may shift the entries after the blocks.
            stages = {index: stages[index] for index in self._list_decoders() if index in stages}
        self._compare_stages(stages, f"the manifest's cuts {self.cuts} put")

    def compare_with_requested_method(self, requested: str) -> None:
        method = requested.strip().lower()
        if method == "balanced":  # The job is given these boundaries, so any would load.
            return
        if method == "uniform":
            is_obeyed = self._is_cut_uniformly()
            if self.is_trainers:
                self._compare_with_trainer(is_uniform=True)
        elif method.startswith("layer"):
            is_obeyed = self._is_cut_by_layer()
        else:
            is_obeyed = parse_numbers(method, "segment_method")[: self.pp] == self.cuts[:-1]
        if not is_obeyed:
            self.findings.differ(
                f"--segment_method {requested} was asked for, "
                f"but Paddle does not cut at {self.cuts} that way"
            )

    def may_have_kept_cuts(self) -> bool:
        """A conversion that leaves the pipeline's degrees alone keeps the source's cuts."""
        degrees = self.manifest.source.get("degrees")
        if not isinstance(degrees, dict):
            return True
        has_stage_files = self.manifest.source.get("layout") in ("fleet", "trainer")
        return has_stage_files and (degrees.get("pp"), degrees.get("vp")) == (self.pp, self.vp)

    def compare_with_source(self, source: Extraction) -> None:
        if source.model.has_pipeline_keys != self.has_pipeline_keys:
            self.compare_with_usual_method(source)
            return
        if find_step(self.manifest.list_steps(), steps.ApplyRules):
            return  # Rules may drop or renumber layers.
        if self.is_trainers and self._is_cut_as_trainer():  # Its config may overrule the source.
            return
        stages = {layer.index: layer.stage for layer in _list_own_layers(source)}
        if not self.has_pipeline_keys:
            if source.job.pipeline.blocks.value != self.target.job.pipeline.blocks.value:
                return
            stages = {
                index: stages[index]
                for index in source.job.pipeline.blocks.value
                if index in stages
            }
        if self.has_stage_files:
            self._compare_stages(stages, "the source, whose cuts were to be kept, has")

    def compare_with_usual_method(self, source: Extraction | None) -> None:
        if self.is_trainers:
            if self.manifest.request or self._has_ignored_cut_settings():
                self._compare_with_trainer()
            return
        if not self.has_pipeline_keys:
            return
        method = self.manifest.facts.method
        if method is None and self.manifest.request is None:
            return  # Version 0.1.0 did not record the method, so it may have been any.
        if method == "uniform":
            is_right = self._is_cut_uniformly()
        elif method == "boundaries" or source is None:
            return
        else:
            # The source's stages may have shown that other entries are the blocks.
            choices = [self._list_blocks(), *source.job.pipeline.blocks.alternatives]
            is_right = any(map(self._is_cut_by, choices))
            if not source.model.has_pipeline_keys:  # A library's model has a uniform fallback.
                is_right = is_right or self._is_cut_uniformly() or self._is_cut_as_trainer()
        if not is_right:
            self.findings.differ(
                f"the target is meant for a job whose cut is {method or 'layer'}, "
                f"but Paddle does not cut at {self.cuts} that way"
            )

    def _has_ignored_cut_settings(self) -> bool:
        """A manifest of format 1 does not say whether the user chose the cuts.

        Its writer did not read these settings. Cuts that disregard them are taken for its own.
        """
        config = self.target.model.config or {}
        if not any(config.get(key) for key in CUT_SETTINGS):
            return False
        blocks = self._list_blocks()
        if len(blocks) % self.pp:
            return self._is_cut_uniformly()
        return self._is_cut_by(blocks)

    def _list_blocks(self) -> tuple[int, ...]:
        recorded = self.manifest.facts.hints.get("blocks")
        if recorded:
            return tuple(parse_numbers(str(recorded), "blocks"))
        return self.target.job.pipeline.blocks.value

    def _list_decoders(self) -> tuple[int, ...]:
        """Leaves out the blocks that predict further tokens, which a job may build later."""
        count = (self.target.model.config or {}).get("num_hidden_layers")
        blocks = self.target.job.pipeline.blocks.value
        return blocks[:count] if isinstance(count, int) else blocks

    def _is_cut_uniformly(self) -> bool:
        return self.claimed_chunks == chunk_uniformly(self.entry_count, self.pp)

    def _is_cut_by(self, blocks: tuple[int, ...]) -> bool:
        return self.claimed_chunks == chunk_by_layer(self.entry_count, self.pp * self.vp, blocks)

    def _is_cut_by_layer(self) -> bool:
        if self._is_cut_by(self._list_blocks()):
            return True
        if self.has_pipeline_keys:
            return False
        return self._is_cut_by(self._list_decoders()) or self._is_cut_as_trainer()

    def _is_cut_as_trainer(self) -> bool:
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
            self.findings.unchecked["where the Trainer's model cuts its pipeline"] = None
        else:
            self._compare_stages(stages, "the Trainer's model builds")

    def _find_stages(self, chunks: list[int]) -> dict[int, int]:
        is_dualpipe = self.target.job.pipeline.is_dualpipe.value and self.vp == 2
        stages = list_stages_of_chunks(self.pp, self.vp, is_dualpipe)
        return {index: stages[chunk] for index, chunk in enumerate(chunks)}

    def _compare_stages(self, expected: Mapping[int, int], authority: str) -> None:
        """`authority` says who expects these stages, with a verb."""
        strays = [
            layer
            for layer in _list_own_layers(self.target)
            if expected.get(layer.index, layer.stage) != layer.stage
        ]
        if not strays:
            return
        first = strays[0]
        names = [layer.prefix.rstrip(".") or layer.parameters[0].key for layer in strays]
        text = (
            f"the layer {names[0]} lies on stage {first.stage}, "
            f"but {authority} it on stage {expected[first.index]}"
        )
        if names[1:]:
            text += f". These are misplaced too: {some(names[1:])}"
        self.findings.differ(text)

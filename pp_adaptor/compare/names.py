"""Checks that the target's tensors have the names by which its job will look for their state."""

from __future__ import annotations

from msgspec.structs import replace

from ..errors import InputError
from ..extract import Extraction
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..rules.numbering import Numbering
from ..rules.pairing import Pairing
from ..segment.naming import named
from .findings import Findings


def check_names(
    source: Extraction,
    reformed: Checkpoint,
    target: Extraction,
    pairing: Pairing,
    findings: Findings,
) -> None:
    """Gives the target's layers the source's names, and predicts their own from those."""
    found = target.checkpoint
    if not target.layout.keyed_by_name(found):
        return
    old = {}
    for ours, theirs in pairing.pairs:
        # A tied head has a name of its own, where a shared layer's copy has the first use's.
        kinds = [[bool(use.layer.shared) for use in tied.uses] for tied in (ours, theirs)]
        for n, use in enumerate(theirs.uses):
            old[use.layer.index, use.key] = ours.uses[n if kinds[0] == kinds[1] else 0]

    def as_in_source(keep_stages: bool) -> Checkpoint:
        layers = []
        for layer in found.layers:
            placed = [old[layer.index, layer.prefix + p.key] for p in layer.parameters]
            held = (replace(p, name=was.parameter.name) for p, was in zip(layer.parameters, placed))
            stage = layer.stage if keep_stages else placed[0].layer.stage
            layers.append(replace(layer, stage=stage).holding(held))
        return found.with_layers(layers)

    hints = target.source.hints
    before = replace(
        as_in_source(False),
        layout=reformed.layout,
        degrees=source.checkpoint.degrees,
        cuts=reformed.cuts,
        config=reformed.config,
        naming=found.naming or reformed.naming,
    )
    numbering = Numbering(before, hints.name_steps or source.source.hints.name_steps)
    try:
        expected = named(
            before, as_in_source(True), numbering, reformed.indexed != found.indexed, Notes()
        )
    except InputError as error:
        findings.accept(f"tensor names were not checked: {str(error).splitlines()[0]}")
        return
    for layer, predicted in zip(found.layers, expected.layers):
        names = {p.key: p.name for p in predicted.parameters}
        for parameter in layer.parameters:
            is_alias = parameter.tied_to or (
                layer.shared and layer not in found.built_on(layer.stage)
            )
            if parameter.is_trained and not is_alias and names[parameter.key] != parameter.name:
                findings.differ(
                    f"{layer.prefix}{parameter.key} is named {parameter.name}, "
                    f"but the job will look for its state under {names[parameter.key]}"
                )

"""Checks how a library's Pipe class cuts a model into stages, or explains why it cannot.

A Pipe class, such as `LlamaForCausalLMPipe`, builds a list of *entries*, which Paddle cuts into
pp × vp chunks. `bounds` are the first entry of each chunk, and then the number of entries. The
class may pad the end of its list, the *tail*, with *empty layers*, which have no weights.

The *blocks* are the entries that are transformer layers. A method such as `layer:LlamaDecoderLayer`
divides the *counted* entries evenly: the blocks, and any others whose class the method names.

`entries.cut(pp, vp)` returns the bounds, or None if the class cannot be built at those degrees.
`source` is the job that saved the checkpoint.
"""

from __future__ import annotations

import dataclasses

from ..conventions import cuts
from ..errors import InputError, list_alternatives
from ..families.pipe_entries import PipeEntries, count_loose_mtp_tensors
from ..model.facts import Doubt
from ..model.job import Cuts, Job
from ..model.notes import Notes


def explain_uneven_layers(entries: PipeEntries, source: Job, pp: int, vp: int) -> str:
    """Returns the message for layers that these degrees do not divide, with what would work."""
    layer_count = len(entries.find_counted_entries())
    block_count = len(entries.blocks)
    if layer_count == block_count:
        subject = f"{layer_count} transformer layers"
    else:
        subject = f"{layer_count} layers, of which {block_count} are transformer layers,"
    lines = [f"{subject} cannot be divided over pp={pp} × vp={vp} stages"]

    choices = _list_degree_choices(entries, layer_count, pp, vp)
    if choices:
        lines.append(f"Choose {', or '.join(choices)}.")

    pipe_class = entries.pipe_class
    # This is the config's key for the padding, if the class has one.
    if pipe_class.trailing_empty_layers_key:
        count_to_next_multiple = -layer_count % (pp * vp)
        empty_count = entries.settings.empty_in_tail + count_to_next_multiple
        padded_settings = dataclasses.replace(entries.settings, empty_in_tail=empty_count)
        padded_entries = PipeEntries(entries.model, source, pipe_class, padded_settings)
        if padded_entries.cut(pp, vp):
            lines.append(
                "To pad the pipeline, pass a --config with "
                f"{pipe_class.trailing_empty_layers_key}: {empty_count}."
            )
    return "\n".join(lines)


def _list_degree_choices(entries: PipeEntries, layer_count: int, pp: int, vp: int) -> list[str]:
    """Returns the flags, such as "--dst_pp 2 or 4", each of which alone would give an even cut."""
    choices = []
    least_pp = 2 if vp > 1 else 1  # Virtual stages need a real pipeline.
    # Some classes fall back to cutting all entries uniformly where pp does not divide their layers.
    # Such a degree can be built, but is not suggested, since it does not divide the layers evenly.
    working_pps = [
        degree
        for degree in range(least_pp, layer_count + 1)
        if entries.cut(degree, vp) and not entries.falls_back_to_uniform(degree)
    ]
    if working_pps:
        choices.append(f"--dst_pp {list_alternatives(working_pps)}")
    if vp > 1:
        working_vps = [degree for degree in range(1, layer_count + 1) if entries.cut(pp, degree)]
        if working_vps:
            choices.append(f"--dst_vp {list_alternatives(working_vps)}")
    return choices


def refuse_mtp_apart_from_norm(entries: PipeEntries, bounds: Cuts, pp: int) -> None:
    """Refuses a cut between ERNIE's multi-token prediction (MTP) tensors and the final norm.

    Neither those tensors' keys nor the norm's have a layer number, so they are read as one `Layer`,
    which can lie on only one stage. "Loose" MTP tensors are those without such a number.
    """
    mtp_entry = entries.loose_mtp_entry
    if mtp_entry is None:
        return
    mtp_stage = cuts.find_entry_stage(bounds, mtp_entry, pp)
    for layer, stage in zip(entries.model.layers, entries.find_stages(bounds, pp)):
        is_outside_blocks = not layer.prefix  # A block has a key prefix, such as `layers.0.`.
        if stage != mtp_stage and is_outside_blocks and count_loose_mtp_tensors(layer):
            raise InputError(
                f"at pp={pp} the MTP layer and the final norm lie on different stages, "
                "which is not written\nChoose a smaller --dst_pp, or --dst_layout flex."
            )


def note_assumed_norm_position(
    entries: PipeEntries, bounds: Cuts, pp: int, source: Job, library_title: str, notes: Notes
) -> None:
    """Warns that the final norm is assumed to precede the empty tail, if that decides its stage.

    PaddleFleet can build the norm on either side of those empty layers. After them, the norm would
    be on the last stage, so the order matters only if this cut puts it on an earlier one.
    """
    is_tail_last = entries.pipe_class.after_blocks[-1] == "empty"
    if not is_tail_last or not entries.settings.empty_in_tail:
        return
    last_block = max(source.pipeline.blocks.value)
    for layer, stage in zip(entries.model.layers, entries.find_stages(bounds, pp)):
        is_after_blocks = layer.index > last_block  # The final norm is such a layer.
        if is_after_blocks and stage != pp - 1:
            text = f"{library_title} builds the final norm before the empty layers of the tail"
            remedy = "If not, pass --like with a checkpoint of the job, or --dst_layout flex."
            notes.assume(Doubt(text, remedy))

"""This module tells the user how to load or resume from a converted flex checkpoint.

*Flex* is the layout of Paddle's distributed checkpoints. The job either runs a library's Trainer,
or calls paddle.distributed.load_state_dict itself.
"""

from __future__ import annotations

from ...families.catalog import TRANSFORMERS, load_libraries
from ...model.files import FlexFiles
from ..common.advice import KEEP_BATCH, Advice, advise_on_key_prefix
from ..common.layout import WriteContext
from ..common.trainer_advice import advise_on_resuming, list_launch_steps
from .dialect import MODEL_FOLDER


def compose_advice(context: WriteContext) -> Advice:
    if not is_for_a_trainer(context):
        return _advise_on_loading(context)
    if context.model.has_optimizer:
        return advise_on_resuming(context)
    return _advise_on_starting_trainer(context)


def _has_trainer_folders(context: WriteContext) -> bool:
    """Returns whether the weights and the optimizer state lie in folders, as a Trainer saves."""
    return bool(context.job.get_layout_files(FlexFiles).folders)


def is_for_a_trainer(context: WriteContext) -> bool:
    """Returns whether the target is meant for the Trainer of a library, such as PaddleFormers."""
    # A flex target is taken to be for a Trainer only if that Trainer saves flex by default.
    trainer_default_layout = load_libraries()[context.job.library.value].layout
    if trainer_default_layout != context.job.layout:
        return False
    # A model imported from transformers gets the keys of the target job's Paddle library. So it is
    # taken to be for that library's Trainer, even if it is not in a Trainer's folders.
    is_import = context.source_job.library.value == TRANSFORMERS
    return _has_trainer_folders(context) or is_import


def _advise_on_starting_trainer(context: WriteContext) -> Advice:
    """Returns the advice for a Trainer that starts from weights alone.

    resume_from_checkpoint opens the optimizer's folders too, whatever it is told to ignore.
    """
    folder = MODEL_FOLDER if _has_trainer_folders(context) else ""
    loading = (
        "Before Trainer.train(), call paddle.distributed.load_state_dict("
        f'model.sharded_state_dict(), "<target>/{folder}"). '
        "resume_from_checkpoint needs optimizer state, so leave it out."
    )
    return Advice.from_steps([*list_launch_steps(context), loading])


def _advise_on_loading(context: WriteContext) -> Advice:
    """Returns the advice for a job that has no Trainer."""
    how = (
        "with paddle.distributed.load_state_dict of Paddle 3.3, "
        f"at a world size of {context.degrees.world_size} with {context.degrees}"
    )
    key_prefix = context.job.get_layout_files(FlexFiles).key_prefix
    prefix_steps = advise_on_key_prefix(context.source_job, target_has_prefix=bool(key_prefix))
    if context.model.has_optimizer:
        # KEEP_BATCH tells the user not to change the global batch size when resuming.
        return Advice.from_steps([f"Load {how}.", *prefix_steps], remarks=[KEEP_BATCH])
    if _has_trainer_folders(context):
        return Advice.from_steps([f"Load {MODEL_FOLDER} {how}.", *prefix_steps])
    return Advice.from_steps([f"Load {how}.", *prefix_steps])

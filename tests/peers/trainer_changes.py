"""Makes a Trainer into one that another version, or a user's subclass, might be.

Each public function takes a Trainer and the library's own class. It runs in a forked rank.
"""

import inspect
import sys
import textwrap
from pathlib import Path

import paddle


def _rewrite_method(trainer, library_class, name, old_text, new_text):
    """Replaces a method with one from an edited copy of its source, which lies in a real file."""
    source = textwrap.dedent(inspect.getsource(getattr(library_class, name)))
    assert old_text in source
    path = Path(trainer.args.output_dir, f"{name}.py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(source.replace(old_text, new_text))
    defined = {}
    library_globals = vars(sys.modules[library_class.__module__])
    exec(compile(path.read_text(), path, "exec"), library_globals, defined)
    setattr(library_class, name, defined[name])


def _make_subclass(trainer, **methods):
    trainer.__class__ = type("MyTrainer", (type(trainer),), methods)


def reword_train(trainer, library_class):
    _rewrite_method(trainer, library_class, "train", "Main training entry point", "Trains")


def add_loader(trainer, library_class):
    line = "self.is_in_train = True"
    added = f"{line}; self._load_data_state(resume_from_checkpoint)"
    _rewrite_method(trainer, library_class, "train", line, added)


def read_another_file_in_loop(trainer, library_class):
    line = "epochs_trained = 0"
    added = f"{line}; os.path.join(resume_from_checkpoint, 'sampler.json')"
    _rewrite_method(trainer, library_class, "_inner_training_loop", line, added)


def rename_argument(trainer, library_class):
    _rewrite_method(trainer, library_class, "train", "resume_from_checkpoint", "checkpoint")


def remove_loop(trainer, library_class):
    del library_class._inner_training_loop


def remove_loader(trainer, library_class):
    del library_class._load_from_checkpoint


def rename_state_file(trainer, library_class):
    sys.modules[library_class.__module__].TRAINER_STATE_NAME = "progress.json"


def override_loader(trainer, library_class):
    _make_subclass(trainer, _load_from_checkpoint=lambda self, checkpoint: None)


def override_train_wholly(trainer, library_class):
    _make_subclass(trainer, train=lambda self, resume_from_checkpoint: None)


def override_train_and_call_the_library(trainer, library_class):
    def train(self, resume_from_checkpoint):
        return library_class.train(self, resume_from_checkpoint)

    _make_subclass(trainer, train=train)


def replace_train_on_the_object(trainer, library_class):
    trainer.train = trainer.train


def run_out_of_memory_on_rank_1(trainer, library_class):
    def set_value(*_):
        raise MemoryError("no room for the tensor")

    if paddle.distributed.get_rank() == 1:
        paddle.Tensor.set_value = set_value


def use_momentum(trainer, library_class):
    trainer.create_scheduler(num_training_steps=10)
    parameters = trainer.model.parameters()
    trainer.optimizer = paddle.optimizer.Momentum(trainer.lr_scheduler, parameters=parameters)


def train_first(trainer, library_class):
    trainer.train()


def index_as_for_many_ranks(trainer, library_class):
    """Has even a small save indexed partly, and warns of how each load was indexed."""
    from pp_adaptor.api import enable
    from pp_adaptor.layouts.flex import one_rank

    one_rank.FEWEST_DEFERRED_FILES = 0
    load_checkpoint = enable.load_checkpoint

    def load_and_tell(model, optimizer, extraction, notes):
        load_checkpoint(model, optimizer, extraction, notes)
        kind = "partial" if extraction.storage.is_partly_indexed else "whole"
        notes.add_notice(f"warning: the index is {kind}")

    enable.load_checkpoint = load_and_tell

"""This module tells what a file in a checkpoint's folder is, as far as its name shows.

A name is a path from the checkpoint's folder, with slashes. A companion is a file that trainers are
known to save beside their tensors, such as a config, a tokenizer or the scheduler's state.
"""

import re

_LOADABLE_FILE = re.compile(
    r"""
      .*\.pd[a-z]+                                  # any of Paddle's own suffixes
    | .*\.(safetensors|distcp|metadata)             # other files of tensors, and their index
    | .*\.(bin|pth?|ckpt|pkl|np[yz])                # saved by PyTorch, pickle or NumPy
    | .*\.(ya?ml|py)                                # settings and code
    | .*\.(model|tiktoken|jinja)                    # vocabularies and chat templates
    | .*(config|index|meta|pp-adapt).*\.json        # JSON that describes the checkpoint
    """,
    re.IGNORECASE | re.VERBOSE,
)
_COMPANION = re.compile(
    r"""
    # These are configs.
      (config|generation_config|lora_config|adapter_config)\.json
    # These belong to the tokenizer.
    | (special_tokens_map|added_tokens|vocab)\.json
    | tokenizer(_config)?\.(json|model)
    | (vocab|merges)\.txt
    | chat_template\.(json|jinja)
    # These hold the trainer's state.
    | trainer_state\.(json|bin)
    | training_args\.bin
    | (scheduler|scaler)\.pdparams
    | meta_state\.pdopt
    | rng_state(_\d+)?\.pth
    # These mark a save as begun or finished.
    | saved_signal_\d+
    | \.\w+\.done\.-?\d+
    | \.saving_info
    | \.checkpoint_done
    """,
    re.VERBOSE,
)
_RANK_NUMBER = re.compile(
    r"""
    # A word for a rank is followed by a number, as in tp00 or worker_3.
      (^|[^a-z]) (rank|worker|node|[tpmd]p|shard|sharding|moe) [_.-]? \d+
    # Or a short number stands before the suffix, as in state_3.bin.
    | [_.-] \d{1,5} \.[a-z]\w*$
    """,
    re.IGNORECASE | re.VERBOSE,
)
_TENSOR_FILE = re.compile(r".*\.(pdparams|pdopt|safetensors|distcp)", re.IGNORECASE)
_TRAINING_FILE = re.compile(r"trainer_state\..*|training_args\.bin|scaler\.pdparams|.*\.pdopt")


def is_log_or_note(name: str) -> bool:
    """Tells whether a file is of a kind that no job loads, so that it may change freely."""
    if _LOADABLE_FILE.fullmatch(_strip_folders(name)):
        return False
    return not is_companion(name)


def is_companion(name: str) -> bool:
    """Tells whether trainers are known to save this file beside their tensors."""
    return _COMPANION.fullmatch(_strip_folders(name)) is not None


def holds_tensors(name: str) -> bool:
    """Tells whether a file is named like one of weights or of optimizer state."""
    return _TENSOR_FILE.fullmatch(name) is not None and not is_companion(name)


def is_of_one_rank(name: str) -> bool:
    """Tells whether a file seems to belong to one process of a job, by a number in its path."""
    return _RANK_NUMBER.search(name) is not None and not is_companion(name)


def is_only_for_training(name: str) -> bool:
    """Tells whether a file serves only to resume training, so that an export can leave it out."""
    return _TRAINING_FILE.fullmatch(name) is not None


def _strip_folders(name: str) -> str:
    _folders, _slash, file_name = name.rpartition("/")
    return file_name

"""What a file in a checkpoint's folder is, as far as its name tells."""

import re

_STATE = re.compile(
    r".*\.(pd[a-z]+|safetensors|distcp|metadata|bin|pth?|ckpt|pkl|np[yz]|ya?ml|py|model"
    r"|tiktoken|jinja)|.*(config|index|meta|pp-adapt).*\.json",
    re.IGNORECASE,
)
_COMPANION = re.compile(
    r"(config|generation_config|lora_config|adapter_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|tokenizer(_config)?\.(json|model)|(vocab|merges)\.txt|chat_template\.(json|jinja)"
    r"|trainer_state\.(json|bin)|training_args\.bin|(scheduler|scaler)\.pdparams|meta_state\.pdopt"
    r"|rng_state(_\d+)?\.pth|saved_signal_\d+|\.\w+\.done\.-?\d+|\.saving_info|\.checkpoint_done"
)
_TENSORS = re.compile(r".*\.(pdparams|pdopt|safetensors|distcp)", re.IGNORECASE)
_RANK_NUMBER = re.compile(
    r"(^|[^a-z])(rank|worker|node|[tpmd]p|shard|sharding|moe)[_.-]?\d+|[_.-]\d{1,5}\.[a-z]\w*$",
    re.IGNORECASE,
)


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def is_loose(name: str) -> bool:
    """Whether a file is a log, a note or the like: no job loads it, and it may change freely."""
    return not (_STATE.fullmatch(_base(name)) or is_companion(name))


def is_companion(name: str) -> bool:
    """Whether trainers are known to save this file beside their tensors."""
    return bool(_COMPANION.fullmatch(_base(name)))


def holds_tensors(name: str) -> bool:
    return bool(_TENSORS.fullmatch(name)) and not is_companion(name)


def is_of_one_rank(name: str) -> bool:
    return bool(_RANK_NUMBER.search(name)) and not is_companion(name)


def is_only_for_training(name: str) -> bool:
    return bool(
        re.fullmatch(r"trainer_state\..*|training_args\.bin|scaler\.pdparams|.*\.pdopt", name)
    )

"""This module recognises a model's assets by their names.

Assets are the files that a model needs besides its weights and its config: its tokenizer, its chat
template, its generation config, its processor, and for a few architectures its code.
"""

import re
from typing import Literal

AssetKind = Literal["tokenizer", "chat template", "generation config", "processor", "model code"]

TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE_FOLDER = "additional_chat_templates"

# These regular expressions match a whole path from the model's folder. `[^/]+` is any file name.
_VOCABULARY = r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|[^/]+\.(model|tiktoken|spm)"
_TOKENIZER_SETTINGS = r"(tokenizer_config|special_tokens_map|added_tokens)\.json"
_PATTERN_BY_KIND: dict[AssetKind, str] = {
    "tokenizer": rf"{_VOCABULARY}|{_TOKENIZER_SETTINGS}|merges\.txt|tokenization_\w+\.py",
    "chat template": rf"chat_template\.(jinja|json)|{TEMPLATE_FOLDER}/[^/]+\.jinja",
    "generation config": r"generation_config\.json",
    "processor": r"(preprocessor|video_preprocessor|processor)_config\.json|\w*processing_\w+\.py",
    "model code": r"(modeling|configuration)_\w+\.py",
}
ASSET_KINDS = tuple(_PATTERN_BY_KIND)


def find_asset_kind(name: str) -> AssetKind | None:
    """Returns the kind of asset at a path from the model's folder, or None for any other file."""
    for kind, pattern in _PATTERN_BY_KIND.items():
        if re.fullmatch(pattern, name):
            return kind
    return None


def is_vocabulary(name: str) -> bool:
    """Tells whether a file is a vocabulary, without which a tokenizer cannot work."""
    return re.fullmatch(_VOCABULARY, name) is not None

"""Makes a tokenizer that a Paddle library has saved one that transformers' AutoTokenizer opens.

PaddleFormers saves through transformers, so its files need no change. PaddleNLP has classes and
file names of its own. A tokenizer.json says everything about a tokenizer, whatever its class.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...formats.asset_names import TOKENIZER_CONFIG, find_asset_kind, is_vocabulary
from ...formats.foreign import what_else
from ...formats.json_file import json_file
from ...formats.output import OutputFile
from ...model.notes import Notes
from .assets import read_asset
from .layout import WriteContext

_PADDLENLP_PIECES = "sentencepiece.bpe.model"
_PIECES = "tokenizer.model"
_CLASSES_WITHOUT_COUNTERPART = (
    "GPTChineseTokenizer",
    "KimiK2TikTokenTokenizer",
    "TikTokenTokenizer",
)
_LLAMA3_SPECIAL_COUNT = 256
_LLAMA3_NAMED_TOKENS = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    9: "<|eot_id|>",
}
"""By their places after the last ordinary token. The other places are reserved."""


def translate_tokenizer(files: Mapping[str, Path], context: WriteContext) -> list[OutputFile]:
    """The result has the files to add or to replace. `files` are those that the export copies."""
    if "tokenizer.json" in files:
        return []
    settings = read_asset(files, TOKENIZER_CONFIG)
    class_name = settings.get("tokenizer_class")
    if class_name == "LlamaTokenizer" and _PADDLENLP_PIECES in files and _PIECES not in files:
        # Under PaddleNLP's name transformers overlooks it, and makes an empty vocabulary.
        return [context.copy_file(files[_PADDLENLP_PIECES], _PIECES)]
    if class_name == "GPTTokenizer":
        return [json_file(TOKENIZER_CONFIG, settings | {"tokenizer_class": "GPT2Tokenizer"})]
    if class_name == "Llama3Tokenizer" and _PIECES in files:
        return [json_file(TOKENIZER_CONFIG, _translate_llama3_settings(settings, files[_PIECES]))]
    return []


def _translate_llama3_settings(settings: dict[str, Any], ranks_file: Path) -> dict[str, Any]:
    """PaddleNLP keeps this tokenizer's special tokens in its code, and saves none of them."""
    first_id = sum(1 for line in ranks_file.read_bytes().splitlines() if line)
    added_tokens = {}
    reserved_count = 0
    for place in range(_LLAMA3_SPECIAL_COUNT):
        text = _LLAMA3_NAMED_TOKENS.get(place)
        if text is None:
            text = f"<|reserved_special_token_{reserved_count}|>"
            reserved_count += 1
        added_tokens[str(first_id + place)] = {"content": text, "special": True}
    saved_tokens = settings.get("added_tokens_decoder")
    if isinstance(saved_tokens, dict):
        added_tokens |= saved_tokens
    defaults = {"bos_token": _LLAMA3_NAMED_TOKENS[0], "eos_token": _LLAMA3_NAMED_TOKENS[1]}
    changes = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added_tokens}
    return defaults | settings | changes


def note_tokenizer_faults(files: Mapping[str, Path], notes: Notes) -> None:
    """Tells the user what will keep transformers from using the export's tokenizer."""
    vocabularies = [path for name, path in files.items() if is_vocabulary(name)]
    if not vocabularies:
        has_settings = any(find_asset_kind(name) == "tokenizer" for name in files)
        missing = "vocabulary for its tokenizer" if has_settings else "tokenizer"
        notes.add_notice(f"the export has no {missing}: copy the model's tokenizer files into it")
        return
    for path in vocabularies:
        with path.open("rb") as file:
            cause = what_else(file.read(64))
        if cause:
            notes.add_notice(f"the tokenizer may not open: {path}: {cause}")
    settings = read_asset(files, TOKENIZER_CONFIG)
    if TOKENIZER_CONFIG in files and not settings:
        notes.add_notice(f"the tokenizer may not open: {files[TOKENIZER_CONFIG]} holds no settings")
    class_name = settings.get("tokenizer_class")
    has_code = any(name.startswith("tokenization_") for name in files)
    needs_code = class_name in _CLASSES_WITHOUT_COUNTERPART or "auto_map" in settings
    if needs_code and not has_code and "tokenizer.json" not in files:
        notes.add_notice(
            f"the export has no code for its tokenizer's class, {class_name}: "
            "copy the published model's tokenizer files into it"
        )
    if "query" in read_asset(files, "chat_template.json"):
        notes.add_notice(
            "chat_template.json is in PaddleNLP's own form, which transformers does not read: "
            "put the template into the export as chat_template.jinja"
        )

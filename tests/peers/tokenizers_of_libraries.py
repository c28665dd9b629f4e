"""Tiny tokenizers as PaddleNLP and PaddleFormers save them, and as transformers opens them.

save LIBRARY CLASS DIR
    Train a vocabulary, and have that class of the library save it in DIR.
open DIR
    Open DIR with transformers' AutoTokenizer.

Both answer with what the tokenizer makes of a few texts. Commands come from stdin, as JSON lists.
"""

import base64
import importlib
import io
import sys
import tempfile
from pathlib import Path

from line_server import serve

TEXTS = ["the quick brown fox", "Lazy dogs sleep, 12345 times!\n\nDon't they?", "模型 naïve"]
SPECIAL_TEXT = "the<|eot_id|>"
CORPUS = [*TEXTS, "the lazy dog jumps over the quick brown fox and sleeps"] * 20
TEMPLATE = "{% for message in messages %}[{{ message['content'] }}]{% endfor %}"
END = "<|endoftext|>"
FORMERS_PACKAGES = Path(__file__).parents[2] / ".venv-paddleformers/lib/python3.11/site-packages"


def train_sentencepiece(folder):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return {"vocab_file": str(folder / "tokenizer.model")}


def train_byte_pairs(folder):
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, vocab_size=320, special_tokens=[END])
    tokenizer.save_model(str(folder))
    tokenizer.save(str(folder / "tokenizer.json"))
    return {"vocab_file": str(folder / "vocab.json"), "merges_file": str(folder / "merges.txt")}


def write_tiktoken_ranks(folder):
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b"12", b"123", b"34"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tokenizer.model").write_text("".join(lines))
    return {"vocab_file": str(folder / "tokenizer.model")}


def build_paddlenlp_tokenizer(tokenizer_class, folder):
    name = tokenizer_class.__name__
    if name == "LlamaTokenizer":
        return tokenizer_class(**train_sentencepiece(folder), chat_template=TEMPLATE)
    if name == "Llama3Tokenizer":
        sys.path.append(str(FORMERS_PACKAGES))  # PaddleNLP's environment has no tiktoken.
        return tokenizer_class(**write_tiktoken_ranks(folder), chat_template=TEMPLATE)
    files = train_byte_pairs(folder)
    if name == "DeepseekTokenizerFast":
        files = {"bos_token": END, "eos_token": END, "unk_token": END}
    if name.endswith("Fast"):
        files["tokenizer_file"] = str(folder / "tokenizer.json")
    return tokenizer_class(**files, chat_template=TEMPLATE)


def build_paddleformers_tokenizer(tokenizer_class, folder):
    if tokenizer_class.__name__ == "LlamaTokenizer":
        train_sentencepiece(folder)
    else:
        train_byte_pairs(folder)
    if tokenizer_class.__name__ == "Qwen2Tokenizer":
        (folder / "tokenizer.json").unlink()  # It would not split digits as Qwen does.
    # A job starts from a published tokenizer, and not from a bare vocabulary.
    published = str(folder / "published")
    tokenizer_class.from_pretrained(str(folder), chat_template=TEMPLATE).save_pretrained(published)
    return tokenizer_class.from_pretrained(published)


def describe(tokenizer):
    ids = [list(tokenizer(text)["input_ids"]) for text in [*TEXTS, SPECIAL_TEXT]]
    return {"ids": ids, "eos": tokenizer.eos_token_id}


def save(library, class_name, target):
    builders = {
        "paddlenlp": build_paddlenlp_tokenizer,
        "paddleformers": build_paddleformers_tokenizer,
    }
    tokenizer_class = getattr(importlib.import_module(f"{library}.transformers"), class_name)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = builders[library](tokenizer_class, Path(folder))
        tokenizer.save_pretrained(target)
        return describe(tokenizer)


def open_with_transformers(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    return describe(tokenizer) | {"chat": chat}


def run(arguments):
    command, *rest = arguments
    return {"save": save, "open": open_with_transformers}[command](*rest)


if __name__ == "__main__":
    serve(run)

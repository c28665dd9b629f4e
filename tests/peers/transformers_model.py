"""transformers as a reference for Hugging Face folders.

logits DIR OUT.npy
    Load DIR, failing on any missing, unexpected or misshapen key: transformers only warns.
resave DIR OUT
    Save DIR again, with the keys and the config that transformers itself writes.
download NAME
    Fetch a public model into the cache, and give its folder.
--serve
    Take these commands from stdin, each a JSON list of arguments.
"""

import sys

import numpy as np
import torch
from huggingface_hub import snapshot_download
from line_server import serve
from token_ids import TOKEN_IDS
from transformers import AutoModelForCausalLM


def load_model(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, local_files_only=True, output_loading_info=True
    )
    problems = [f"{kind}: {sorted(items)}" for kind, items in report.items() if items]
    # Serving stacks choose the class by this entry, although transformers does not.
    if model.config.architectures != [type(model).__name__]:
        problems.append(f"architectures {model.config.architectures} is not {type(model).__name__}")
    if problems:
        raise SystemExit("\n".join(problems))
    return model.eval()


def logits(folder, out):
    with torch.no_grad():
        np.save(out, load_model(folder)(torch.from_numpy(TOKEN_IDS)).logits.numpy())


def resave(folder, out):
    load_model(folder).save_pretrained(out)


def download(name):
    return snapshot_download(
        name,
        allow_patterns=["*.json", "*.txt", "*.safetensors"],
        ignore_patterns=["onnx/*", "runs/*"],
    )


def run(arguments):
    command, *rest = arguments
    return {"logits": logits, "resave": resave, "download": download}[command](*rest)


if __name__ == "__main__":
    serve(run) if sys.argv[1:] == ["--serve"] else print(run(sys.argv[1:]) or "done")

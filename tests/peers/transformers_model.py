"""Logits of a Hugging Face folder: `logits DIR OUT.npy`.

Fails on any missing, unexpected or misshapen key, which transformers only warns about.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["logits"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    with torch.no_grad():
        logits = load_model(args.folder)(torch.from_numpy(TOKEN_IDS)).logits
    np.save(args.out, logits.numpy())


if __name__ == "__main__":
    main()

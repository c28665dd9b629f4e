"""Trains the fleet checkpoints in sample_ckpts/ again: python -m tools.make_samples"""

import argparse
import dataclasses
import shutil
import tempfile
from pathlib import Path

from tests.rig.job import Job
from tests.rig.train import train

SAMPLES: dict[str, Job] = {
    "gpt_pp4": Job(layers=4, hidden=8, pp=4),
    "gpt_bf16_pp2_sharding2": Job(layers=4, hidden=8, pp=2, sharding=2, dtype="bfloat16"),
    "llama_mp2_pp2": Job(model="llama", layers=4, hidden=8, pp=2, mp=2),
}


def make(job: Job, target: Path) -> None:
    """Keeps the old sample until the new one is whole."""
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, target.name)
        train(dataclasses.replace(job, save=str(draft)))
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(draft, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "sample_ckpts")
    out: Path = parser.parse_args().out
    for name, job in SAMPLES.items():
        make(job, out / name)
        print(out / name)


if __name__ == "__main__":
    main()

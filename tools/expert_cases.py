"""The benchmark's cases for the cost of each tensor, and for `resume`.

Their expert model has DeepSeek-V3's 45,000 tensors, each of a few hundred bytes.
"""

import json
import pickle
import shutil
import subprocess
import sys
import tarfile
from collections import defaultdict
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pp_adaptor
from pp_adaptor.conventions.keys import find_numbered_prefixes
from pp_adaptor.formats.paddle_file import read_tensors
from pp_adaptor.layouts.common.optimizer_file import lay_out_optimizer_file
from pp_adaptor.model.tensor import Tensor
from tools.measuring import Command, Row
from tools.synthetic import DEEPSEEK_V3, TINY_DEEPSEEK, Llama, write, write_deepseek

if TYPE_CHECKING:
    from tools.cases import Bench

ROOT = Path(__file__).parent.parent.resolve()
PP_ADAPT = Path(sys.executable).with_name("pp-adapt")
RELEASE_0_2_0 = "1a7e00d"
TO_FORMERS = "--dst_layout flex --dst_library paddleformers"


def _unpack_release(folder: Path) -> None:
    archive = subprocess.check_output(["git", "archive", RELEASE_0_2_0, "pp_adaptor"], cwd=ROOT)
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)


def _make_model(bench: "Bench", layers: int) -> Path:
    sizes = TINY_DEEPSEEK | {"num_hidden_layers": layers}
    return bench.made(f"experts_{layers}", partial(write_deepseek, sparse=False, **sizes))


def _list_commands(bench: "Bench", layers: int, release: Path | None = None) -> dict[str, Command]:
    """Returns four commands, of today's code or of the earlier release in the given folder."""
    model = _make_model(bench, layers)
    importing = bench.adapt(model, f"{TO_FORMERS} --dst_mp 2 --dst_sharding 4 --dst_ep 8")
    job_name = f"experts_{layers}_job"
    if release is not None:
        # An earlier release cannot read today's manifest, so it imports a job of its own.
        job_name += f"_of_{release.name}"
    job = bench.output(job_name, _run_with(release, importing))
    commands = {
        "import": importing,
        "change of tp and ep": bench.adapt(job, "--dst_mp 4 --dst_sharding 4 --dst_ep 16"),
        "export": bench.adapt(job, "--dst_layout huggingface"),
        "verify": Command([PP_ADAPT, "verify", model, job], [model, job]),
    }
    return {name: _run_with(release, command) for name, command in commands.items()}


def _run_with(release: Path | None, command: Command) -> Command:
    if release is None:
        return command
    return command._replace(words=["env", f"PYTHONPATH={release}", *command.words])


def against_release(bench: "Bench") -> list[Row]:
    release = bench.made("release_0_2_0", _unpack_release)
    old_commands = _list_commands(bench, layers=61, release=release)
    new_commands = _list_commands(bench, layers=61)
    rows = []
    for name, new_command in new_commands.items():
        rows += bench.run({f"0.2.0, {name}": old_commands[name], f"pp-adapt, {name}": new_command})
    return rows


def at_ten_times_the_size(bench: "Bench") -> list[Row]:
    """Three layers have no experts, so the larger model has ten times the expert layers."""
    small_commands = _list_commands(bench, layers=3 + 6)
    large_commands = _list_commands(bench, layers=3 + 60)
    rows = []
    for name, small in small_commands.items():
        rows += bench.run({f"{name}, 6 layers": small, f"{name}, 60 layers": large_commands[name]})
    return rows


def list_entries(checkpoint: Path) -> list[tuple[str, dict[str, Any]]]:
    """Returns the `entries` of resuming_rank.py's job that has this checkpoint's weights."""
    shapes = {}
    for tensor in pp_adaptor.peek(checkpoint, tensors=True).tensors:
        if tensor.key.endswith(("weight", "bias")):
            shapes[tensor.key] = tensor.shape
    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, numbered in zip(shapes, find_numbered_prefixes(shapes)):
        prefix = numbered.prefix if numbered else key.removesuffix("weight")
        entries[prefix][key.removeprefix(prefix)] = shapes[key]
    return list(entries.items())


def write_trained_model(model: Path, folder: Path) -> None:
    """Writes a Hugging Face model as one file of PaddleFormers', with AdamW's state beside it."""
    weights = folder / "model.pdparams"
    pp_adaptor.adapt(model, weights, dst_library="paddleformers")
    (folder / "model.pdparams.pp-adapt.json").unlink()
    shutil.copy(model / "config.json", folder)
    states = []
    for weight in read_tensors(weights).values():
        state = dict.fromkeys(["moment1_0", "moment2_0"], weight.tensor)
        state |= dict.fromkeys(["beta1_pow_acc_0", "beta2_pow_acc_0"], Tensor("float32", (1,)))
        states.append((weight.name, state))
    write(folder, lay_out_optimizer_file("model.pdopt", states, {}))


def _pickle_metadata_as_python_does(checkpoint: Path) -> None:
    """Python's pickler keeps a memo, which makes a real job's files slower to read than ours."""
    for path in checkpoint.rglob("*.metadata"):
        metadata = pickle.loads(path.read_bytes())  # The benchmark has just written this file.
        path.write_bytes(pickle.dumps(metadata, protocol=4))
    (checkpoint / "pp-adapt.json").unlink()


def _make_loading(job_path: Path, checkpoint: Path, loader: str) -> Command:
    words = [sys.executable, ROOT / "tools" / "resuming_rank.py", job_path, checkpoint, loader]
    return Command(words, [checkpoint], reports_seconds=True)


def resume_one_of_many(bench: "Bench") -> list[Row]:
    """One rank of 2,048 loads a save of as many, which has the same degrees."""
    model = _make_model(bench, layers=61)
    trained = bench.made("experts_trained", partial(write_trained_model, model))
    flags = f"{TO_FORMERS} --dst_pp 16 --dst_sharding 128 --dst_ep 64"
    job = {"pp": 16, "sharding": 128, "ep": 64, "stage": 7, "rank_in_stage": 5}
    job["expert_count"] = DEEPSEEK_V3["n_routed_experts"]

    def write_save(source: Path, folder: Path) -> None:
        subprocess.run(list(map(str, bench.adapt(source, flags).words)), check=True)
        _pickle_metadata_as_python_does(folder)

    commands = {}
    entries = list_entries(trained / "model.pdparams")
    for name, source in (("weights", model), ("state", trained / "model.pdparams")):
        save = bench.made(f"experts_2048_{name}", partial(write_save, source))
        job_path = bench.folder / f"job_{name}.json"
        settings = job | {"entries": entries, "has_optimizer": name == "state"}
        job_path.write_text(json.dumps(settings))
        loading = _make_loading(job_path, save, "pp-adapt")
        report = json.loads(subprocess.check_output(loading.words).splitlines()[-1])
        file_count = len(list(save.rglob("*.distcp")))
        commands[f"pp-adapt, {name}: opens {report['files']} of {file_count} files"] = loading
    return bench.run(commands)


def resume_beside_paddle(bench: "Bench") -> list[Row]:
    """One rank without tensor parallelism loads a flex save of mp 2."""
    model = bench.made("llama_20", Llama(layers=20).write)
    save = bench.output("llama_20_flex", bench.adapt(model, f"{TO_FORMERS} --dst_mp 2"))
    job_path = bench.folder / "job_llama.json"
    job_path.write_text(json.dumps({"entries": list_entries(save), "dtype": "bfloat16"}))
    return bench.run(
        {
            "load_state_dict": _make_loading(job_path, save / "model_state", "paddle"),
            "pp-adapt": _make_loading(job_path, save, "pp-adapt"),
        }
    )

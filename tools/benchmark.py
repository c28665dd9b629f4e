"""Measures pp-adapt beside cp -r and Paddle's own tools, and prints Markdown tables.

    python -m tools.benchmark [CASE ...] [--folder DIR] [--rounds 5] [--chart docs/benchmark.svg]

It needs about 30 GB of disk in --folder, and 10 GB of memory for Paddle's tools.
"""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it also runs as a script

import pp_adaptor
from pp_adaptor.errors import human_bytes
from tools import pangu_model
from tools.measuring import Command, Row, alternate
from tools.synthetic import Gpt, write_replicated_flex

PP_ADAPT = Path(sys.executable).with_name("pp-adapt")
SAMPLE = Path(__file__).parent.parent.resolve() / "sample_ckpts" / "gpt_pp4"
PADDLE_GATHER = """
import sys, paddle
from paddle.distributed.flex_checkpoint.dcp.load_state_dict import load_merged_state_dict
paddle.save(load_merged_state_dict(sys.argv[1]), sys.argv[2] + "/model.pdparams")
"""


class Bench:
    def __init__(self, folder: Path, rounds: int, without: list[str]) -> None:
        self.without = without
        self.folder, self.out, self.rounds = folder, folder / "out", rounds

    def made(self, name: str, write: Callable[[Path], object]) -> Path:
        """An input, which is kept for later runs."""
        path, unfinished = self.folder / name, self.folder / "unfinished"
        if not path.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            write(unfinished)
            unfinished.rename(path)
        return path

    def adapt(self, source: Path, flags: str) -> Command:
        paths = ["--src_path", source, "--dst_path", self.out]
        return [PP_ADAPT, "adapt", *paths, "--workers", 2, *flags.split()]

    def copy(self, source: Path) -> Command:
        return ["cp", "-r", source, self.out]

    def run(self, commands: dict[str, Command], rounds: int | None = None) -> list[Row]:
        chosen = {n: c for n, c in commands.items() if not any(w in n for w in self.without)}
        return alternate(chosen, self.out, min(rounds or self.rounds, self.rounds))

    def big(self) -> list[Row]:
        source = self.made("big", Gpt().write)
        paddles = [sys.executable, "-m", "paddle.distributed.fleet.utils.pp_parallel_adaptor"]
        flags = "--src_mp 1 --src_pp 4 --src_vp 1 --dst_pp 2 --dst_vp 1 --transformer_layer_num 24"
        paths = ["--src_path", source, "--dst_path", self.out]
        return self.run(
            {
                "cp -r": self.copy(source),
                "pp 4 to 2": self.adapt(source, "--dst_pp 2"),
                "pp 4 to 2, --checksum": self.adapt(source, "--dst_pp 2 --checksum"),
                "to pp 2, mp 2, sharding 2": self.adapt(
                    source, "--dst_pp 2 --dst_mp 2 --dst_sharding 2"
                ),
                "to mp 32": self.adapt(source, "--dst_mp 32"),
                "pp 4 to 2, Paddle's adaptor": [*paddles, *paths, *flags.split()],
            }
        )

    def gather(self) -> list[Row]:
        small = self.made("small", Gpt(layers=8).write)
        source = self.made(
            "flex", lambda to: pp_adaptor.adapt(small, to, dst_layout="flex", dst_mp=2, dst_pp=2)
        )
        return self.run(
            {
                "cp -r": self.copy(source),
                "gather": self.adapt(source, "--dst_world_size 1"),
                "load_merged_state_dict, save": [
                    sys.executable,
                    "-c",
                    PADDLE_GATHER,
                    source,
                    self.out,
                ],
            }
        )

    def serving(self) -> list[Row]:
        sizes = pangu_model.FULL_SIZE | {"hidden_size": 2048, "num_hidden_layers": 4}
        sizes |= {"num_dense_layers": 1, "num_routed_experts": 32, "moe_intermediate_size": 1024}
        source = self.made("pangu", lambda to: pangu_model.write_model(to, **sizes))
        ranks = self.made(
            "ranks",
            lambda to: subprocess.run(
                [*map(str, _split(source, to, 8))], check=True, capture_output=True
            ),
        )
        return self.run(
            {"cp -r of the output": self.copy(ranks), "8-way split": _split(source, self.out, 8)}
        )

    def sizes(self) -> list[Row]:
        models = {
            "1.4 GB": Gpt(layers=4, vocabulary=24000),
            "2.8 GB": Gpt(layers=8, vocabulary=50304),
        }
        commands = {
            name: self.adapt(self.made(name, gpt.write), "--dst_pp 2")
            for name, gpt in models.items()
        }
        commands["5.7 GB"] = self.adapt(self.made("big", Gpt().write), "--dst_pp 2")
        wide = self.made("wide", Gpt(layers=2, pp=1, vocabulary=1 << 18).write)
        commands["4.1 GB with 1 GiB tensors, to mp 2"] = self.adapt(wide, "--dst_mp 2")
        return self.run(commands, 3)

    def tensors(self) -> list[Row]:
        commands = {}
        for layers in (32, 320):
            gpt = Gpt(layers, hidden=32, vocabulary=64, pp=32, mp=4)
            source = self.made(f"layers_{layers}", gpt.write)
            count = len(pp_adaptor.peek(source, tensors=True).tensors)
            commands[f"{count:,} tensors"] = self.adapt(source, "--dst_pp 16")
        return self.run(commands, 3)

    def replicas(self) -> list[Row]:
        commands = {}
        for count in (32, 256):
            source = self.made(
                f"replicas_{count}", partial(write_replicated_flex, keys=2000, replicas=count)
            )
            commands[f"2,000 keys × {count} replicas"] = self.adapt(source, "--dst_world_size 1")
        return self.run(commands, 1)

    def planning(self) -> list[Row]:
        gpt = Gpt(layers=128, hidden=17408, pp=32, mp=8, sharding=4)
        fleet = self.made("sparse_fleet", partial(gpt.write, sparse=True))
        pangu = self.made(
            "sparse_pangu", lambda to: pangu_model.write_model(to, True, **pangu_model.FULL_SIZE)
        )
        size = human_bytes(pp_adaptor.peek(fleet).bytes)
        return self.run(
            {
                f"1,024 ranks, {size}, pp 32 to 16": self.adapt(fleet, "--dst_pp 16 --dry_run"),
                "openPangu at full size, 32 ranks": [*_split(pangu, self.out, 32), "--dry_run"],
            },
            1,
        )

    def start(self) -> list[Row]:
        return self.run(
            {
                "import typer, numpy": [sys.executable, "-c", "import typer, numpy"],
                "--help": [PP_ADAPT, "--help"],
                "peek": [PP_ADAPT, "peek", SAMPLE],
            }
        )


CASES = ("big", "gather", "serving", "sizes", "tensors", "replicas", "planning", "start")


def _split(source: Path, output: Path, ways: int) -> Command:
    sizes = [word for name in ("attn", "moe", "embed") for word in (f"--{name}_tp_size", ways)]
    return [
        PP_ADAPT,
        "split",
        "--model_path",
        source,
        "--output_path",
        output,
        "--workers",
        2,
        *sizes,
    ]


def print_table(case: str, rows: list[Row]) -> None:
    print(
        f"\n| {case} | Median seconds (range) | Ratio | Peak memory | Read |\n|---|---|---|---|---|"
    )
    for name, seconds, ratio, peak, read in rows:
        times = f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        print(
            f"| {name} | {times} | {ratio:.2f} | {human_bytes(peak)} | {human_bytes(read)} |",
            flush=True,
        )


def draw_chart(rows: list[Row], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    times, memory = figure.subplots(1, 2, sharey=True)
    names = [row.name for row in rows]
    colours = ["#999999" if "cp" in name or "Paddle" in name else "#2b6cb0" for name in names]
    panels = (
        (times, "Time, over that of cp -r", [row.ratio for row in rows], "%.2f"),
        (memory, "Peak memory, MB", [row.peak_bytes / 1e6 for row in rows], "%.0f"),
    )
    for axes, title, values, form in panels:
        axes.bar_label(axes.barh(names, values, color=colours), fmt=form, padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(values)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    times.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", action="append", default=[], help="skip rows with this text")
    parser.add_argument("--chart", type=Path, help="where to draw the case `big`")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(args.folder.resolve(), args.rounds, args.without)
    for case in args.cases:
        rows = getattr(bench, case)()
        print_table(case, rows)
        if args.chart and case == "big":
            draw_chart(rows, args.chart)


if __name__ == "__main__":
    main()

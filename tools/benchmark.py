"""Measures pp-adapt beside a plain copy and beside other tools, and prints Markdown tables.

    python -m tools.benchmark [CASE ...] [--folder DIR] [--rounds 3] [--chart docs/benchmark.svg]

It needs about 50 GB of disk in --folder, and 20 GB of memory, most of it for the page cache.
The case `sharing` means something only where --folder is on XFS or Btrfs.
"""

import argparse
import compileall
import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it also runs as a script

import pp_adaptor
from pp_adaptor.errors import format_bytes
from tools.cases import CASES, Bench
from tools.measuring import Row


def _choose_colour(row: Row) -> str:
    return "#2b6cb0" if row.name.startswith("pp-adapt") else "#999999"


def print_table(case: str, rows: list[Row]) -> None:
    print(
        f"\n| {case} | Median seconds (range) | Ratio | Memory | New disk | CPU seconds (ratio) |"
    )
    print(f"{'|---' * 6}|")
    for name, seconds, ratio, peak, disk, cpu_seconds, cpu_ratio in rows:
        times = f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        cpu = f"{cpu_seconds:.1f} ({cpu_ratio:.2f})"
        cells = (name, times, f"{ratio:.2f}", format_bytes(peak), format_bytes(disk), cpu)
        print(f"| {' | '.join(cells)} |", flush=True)


def draw_chart(rows: list[Row], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    times, memory = figure.subplots(1, 2, sharey=True)
    names = [row.name for row in rows]
    colours = [_choose_colour(row) for row in rows]
    panels = (
        (times, "Time, over that of the faster copy", [row.ratio for row in rows], "%.2f"),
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
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm_ups", type=int, default=1, help="rounds that do not count")
    parser.add_argument("--without", action="append", default=[], help="skip rows with this text")
    parser.add_argument("--chart", type=Path, help="where to draw the case `pp`")
    args = parser.parse_args()
    unknown_cases = set(args.cases) - set(CASES)
    if unknown_cases:
        parser.error(f"no such case: {', '.join(unknown_cases)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(Path(pp_adaptor.__file__).parent, quiet=1)  # as an installation does
    bench = Bench(args.folder.resolve(), args.rounds, args.warm_ups, args.without)
    for case in args.cases:
        rows = getattr(bench, case)()
        print_table(case, rows)
        if args.chart and case == "pp":
            draw_chart(rows, args.chart)


if __name__ == "__main__":
    main()

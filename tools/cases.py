"""What the benchmark measures. Each case gives the rows of one table."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pp_adaptor
from pp_adaptor.errors import format_bytes
from tools import bucket_cases, expert_cases, pangu_model, rivals
from tools.measuring import Command, Row, alternate
from tools.synthetic import Gpt, Llama, write_deepseek, write_replicated_flex

PP_ADAPT = Path(sys.executable).with_name("pp-adapt")
SAMPLE = Path(__file__).parent.parent.resolve() / "sample_ckpts" / "gpt_pp4"
PADDLEFORMERS = Path(__file__).parent.parent.resolve() / ".venv-paddleformers"
RESHARD = "--dst_pp 2 --dst_mp 2 --dst_sharding 2"
CASES = (
    *("pp", "reshard", "gather", "export", "imported", "verify", "replicas", "lora", "fp8"),
    *("cold", "sharing", "serving", "sizes", "tensors", "planning", "plans", "start"),
    *("layers", "patterns", "jobs", "average", "terms", "running"),
    *("stats", "cold_stats", "diff"),
    *("verify_export", "experts", "expert_growth", "resume", "resume_of_many"),
    *("bucket", "bucket_import", "bucket_peek"),
)


class Bench:
    """A bench has a method for each case, and keeps the cases' inputs in its folder."""

    def __init__(self, folder: Path, rounds: int, warm_ups: int, without: list[str]) -> None:
        self.without = without
        self.folder = folder
        self.out = folder / "out"
        self.rounds = rounds
        self.warm_ups = warm_ups

    def made(self, name: str, write: Callable[[Path], object]) -> Path:
        """Returns the folder of an input. `write` makes it once, and it is kept for later runs."""
        path = self.folder / name
        if not path.exists():
            shutil.rmtree(self.out, ignore_errors=True)
            write(self.out)
            self.out.rename(path)
        return path

    def output(self, name: str, command: Command) -> Path:
        """Returns the folder that a command writes, which is kept as an input."""
        words = list(map(str, command.words))
        return self.made(name, lambda _: subprocess.run(words, check=True, capture_output=True))

    def adapt(self, source: Path, flags: str, *more: object) -> Command:
        paths = ["--src_path", source, "--dst_path", self.out]
        return Command([PP_ADAPT, "adapt", *paths, "--workers", 2, *flags.split(), *more], [source])

    def split(self, source: Path, ways: int, *more: str) -> Command:
        sizes = [word for name in ("attn", "moe", "embed") for word in (f"--{name}_tp_size", ways)]
        paths = ["--model_path", source, "--output_path", self.out]
        return Command([PP_ADAPT, "split", *paths, "--workers", 2, *sizes, *more], [source])

    def run(self, commands: dict[str, Command]) -> list[Row]:
        chosen = {}
        for name, command in commands.items():
            if not any(text in name for text in self.without):
                chosen[name] = command
        return alternate(chosen, self.out, self.rounds, self.warm_ups)

    def against_copies(
        self, conversion: Command, others: dict[str, Command] | None = None
    ) -> list[Row]:
        """Measures a conversion beside plain copies of its output, and any other commands."""
        output = self.output("output", conversion)
        try:
            copies = rivals.copies(output, self.out, conversion.is_cold)
            return self.run(copies | {"pp-adapt": conversion} | (others or {}))
        finally:
            shutil.rmtree(output)

    @property
    def gpt(self) -> Path:
        return self.made("gpt", Gpt().write)

    @property
    def llama(self) -> Path:
        return self.made("llama", Llama().write)

    def pp(self) -> list[Row]:
        others = {
            "pp-adapt --checksum": self.adapt(self.gpt, "--dst_pp 2 --checksum"),
            "Paddle's adaptor": rivals.paddles_adaptor(self.gpt, self.out),
        }
        return self.against_copies(self.adapt(self.gpt, "--dst_pp 2"), others)

    def reshard(self) -> list[Row]:
        return self.against_copies(self.adapt(self.gpt, RESHARD))

    def gather(self) -> list[Row]:
        flex = self.output("flex", self.adapt(self.gpt, "--dst_layout flex --dst_mp 2 --dst_pp 2"))
        return self.against_copies(self.adapt(flex, "--dst_world_size 1"))

    @property
    def llama_job(self) -> Path:
        return self.output(
            "job", self.adapt(self.llama, "--dst_layout trainer --dst_mp 2 --dst_pp 2")
        )

    def export(self) -> list[Row]:
        return self.against_copies(self.adapt(self.llama_job, "--dst_layout huggingface"))

    def imported(self) -> list[Row]:
        return self.against_copies(self.adapt(self.llama, "--dst_layout trainer --dst_mp 2"))

    def verify(self) -> list[Row]:
        return self._against_diff(self.gpt, self.output("resharded", self.adapt(self.gpt, RESHARD)))

    def verify_export(self) -> list[Row]:
        exporting = self.adapt(self.llama_job, "--dst_layout huggingface")
        return self._against_diff(self.llama_job, self.output("exported", exporting))

    def _against_diff(self, source: Path, target: Path) -> list[Row]:
        copy = self.made(f"{target.name}_copy", partial(shutil.copytree, target))
        return self.run(
            {
                "diff -r": Command(["diff", "-r", target, copy], [target, copy]),
                "pp-adapt": Command([PP_ADAPT, "verify", source, target], [source, target]),
            }
        )

    def experts(self) -> list[Row]:
        return expert_cases.against_release(self)

    def expert_growth(self) -> list[Row]:
        return expert_cases.at_ten_times_the_size(self)

    def resume(self) -> list[Row]:
        return expert_cases.resume_beside_paddle(self)

    def resume_of_many(self) -> list[Row]:
        return expert_cases.resume_one_of_many(self)

    def running(self) -> list[Row]:
        """Twice the layers should need no more memory, in transformers or in PaddleFormers."""
        pythons = ["--python", rivals.TRANSFORMERS_PYTHON, "--python", PADDLEFORMERS]
        commands = {}
        for layers, source in ((25, self.llama), (50, self.made("llama_50", Llama(50).write))):
            flags = "--dst_layout flex --dst_library paddleformers --dst_mp 2"
            target = self.output(f"{source.name}_paddleformers", self.adapt(source, flags))
            words = [PP_ADAPT, "verify", source, target, "--run", *pythons]
            commands[f"verify --run, {layers} layers"] = Command(words, [source, target])
        return self.run(commands)

    def stats(self, is_cold: bool = False) -> list[Row]:
        reading = ["sh", "-c", 'cat "$0"/*/* > /dev/null', self.gpt]
        measuring = [PP_ADAPT, "stats", self.gpt, "--workers", 2]
        return self.run(
            {
                "cat": Command(reading, [self.gpt], is_cold),
                "pp-adapt": Command(measuring, [self.gpt], is_cold),
            }
        )

    def cold_stats(self) -> list[Row]:
        return self.stats(is_cold=True)

    def diff(self) -> list[Row]:
        """The copy is equal, or `diff -r` would stop early. pp-adapt takes no such short cut."""
        resharded = self.output("resharded", self.adapt(self.gpt, RESHARD))
        copy = self.made("gpt_copy", partial(shutil.copytree, self.gpt))
        comparing = [PP_ADAPT, "diff", "--workers", 2, self.gpt]
        return self.run(
            {
                "diff -r": Command(["diff", "-r", self.gpt, copy], [self.gpt, copy]),
                "pp-adapt": Command([*comparing, copy], [self.gpt, copy]),
                "pp-adapt, other degrees": Command([*comparing, resharded], [self.gpt, resharded]),
            }
        )

    def bucket(self) -> list[Row]:
        conversions = {"pp 2": "--dst_pp 2", "pp 2 with --copy": "--dst_pp 2 --copy"}
        conversions["pp 2, mp 2 and sharding 2"] = RESHARD
        return bucket_cases.convert(self, self.gpt, conversions)

    def bucket_import(self) -> list[Row]:
        conversions = {"to tp 2": "--dst_layout trainer --dst_mp 2"}
        return bucket_cases.convert(self, self.llama, conversions)

    def bucket_peek(self) -> list[Row]:
        return bucket_cases.peek(self, self.gpt)

    def replicas(self) -> list[Row]:
        source = self.made("replicas", partial(write_replicated_flex, keys=2000, replicas=256))
        gathering = self.adapt(source, "--dst_world_size 1")
        return self.run({"pickle.load": rivals.unpickling(source), "pp-adapt": gathering})

    def lora(self) -> list[Row]:
        adapter = self.made("adapter", Llama().write_adapter)
        others = {"PEFT's merge_and_unload": rivals.pefts_merge(self.llama, adapter, self.out)}
        return self.against_copies(self.adapt(self.llama, "--merge_lora", adapter), others)

    def fp8(self) -> list[Row]:
        source = self.made("fp8", partial(Llama().write, fp8=True))
        others = {"a NumPy loop": rivals.numpy_loop(source, self.out)}
        return self.against_copies(self.adapt(source, "--dtype bfloat16"), others)

    def _list_saves(self, count: int, llama: Llama) -> list[Path]:
        """Returns the folders of several saves, which lie in a folder of their own."""

        def write_saves(run: Path) -> None:
            for step in range(count):
                llama.write(run / f"step_{step}")

        return sorted(self.made(f"run_{count}_{llama.layers}", write_saves).iterdir())

    def _average(self, saves: list[Path], *flags: str) -> Command:
        words = [PP_ADAPT, "average", *saves, "--dst_path", self.out, "--workers", 2, *flags]
        return Command(words, saves)

    def average(self) -> list[Row]:
        """The baseline is a copy of the three sources, since an average has to read them all."""
        saves = self._list_saves(3, Llama(layers=8))
        to_tp2 = ["--weights", "1,2,5", "--dst_layout", "trainer", "--dst_mp", "2"]
        commands = {
            "pp-adapt": self._average(saves),
            "pp-adapt, weighted and to tp 2": self._average(saves, *to_tp2),
            "PaddleFormers' mergekit": rivals.formers_mergekit(saves, self.out),
        }
        return self.run(rivals.copies(saves[0].parent, self.out) | commands)

    def terms(self) -> list[Row]:
        """Ten times the sources should take about the same memory."""
        saves = self._list_saves(30, Llama(layers=1, vocabulary=4096))
        return self.run({"3 sources": self._average(saves[:3]), "30 sources": self._average(saves)})

    def cold(self) -> list[Row]:
        return self.against_copies(self.adapt(self.gpt, "--dst_pp 2")._replace(is_cold=True))

    def sharing(self) -> list[Row]:
        flags = "--dst_pp 2 --dst_sharding 2"
        return self.run(
            {
                "pp-adapt --copy": self.adapt(self.gpt, flags, "--copy"),
                "pp-adapt": self.adapt(self.gpt, flags),
                "pp-adapt, and to mp 2": self.adapt(self.gpt, RESHARD),
            }
        )

    def serving(self) -> list[Row]:
        sizes = pangu_model.FULL_SIZE | {"hidden_size": 2048, "num_hidden_layers": 4}
        sizes |= {"num_dense_layers": 1, "num_routed_experts": 32, "moe_intermediate_size": 1024}
        source = self.made("pangu", lambda to: pangu_model.write_model(to, **sizes))
        return self.against_copies(self.split(source, 8))

    def sizes(self) -> list[Row]:
        small = self.made("small", Gpt(layers=4, vocabulary=24000).write)
        wide = self.made("wide", Gpt(layers=2, pp=1, vocabulary=1 << 18).write)
        return self.run(
            {
                "1.4 GB": self.adapt(small, "--dst_pp 2"),
                "5.7 GB": self.adapt(self.gpt, "--dst_pp 2"),
                "4.1 GB with tensors of 1 GiB, to mp 2": self.adapt(wide, "--dst_mp 2"),
            }
        )

    def tensors(self) -> list[Row]:
        commands = {}
        for layers in (32, 320):
            gpt = Gpt(layers, hidden=32, vocabulary=64, pp=32, mp=4)
            source = self.made(f"layers_{layers}", gpt.write)
            count = len(pp_adaptor.peek(source, tensors=True).tensors)
            commands[f"{count:,} tensors"] = self.adapt(source, "--dst_pp 16")
        return self.run(commands)

    def layers(self) -> list[Row]:
        """Ten times the layers should take at most ten times as long."""
        conversions = {}
        checks = {}
        for layers in (100, 1000):
            source = self.made(f"deep_{layers}", Gpt(layers, hidden=8, vocabulary=16, pp=2).write)
            conversion = self.adapt(source, "--dst_pp 1")
            target = self.output(f"deep_{layers}_pp1", conversion)
            conversions[f"adapt, {layers:,} layers"] = conversion
            checks[f"verify, {layers:,} layers"] = Command([PP_ADAPT, "verify", source, target])
        return [*self.run(conversions), *self.run(checks)]

    def patterns(self) -> list[Row]:
        """A pattern for each module should add little to the time of a merge."""
        llama = Llama(layers=80, hidden=64, width=64, vocabulary=64)
        base = self.made("deep_llama", llama.write)
        plain = self.made("deep_adapter", llama.write_adapter)
        patterned = self.made("deep_patterns", partial(llama.write_adapter, with_patterns=True))
        return self.run(
            {
                "one rank for 560 modules": self.adapt(base, "--merge_lora", plain),
                "a pattern for each": self.adapt(base, "--merge_lora", patterned),
            }
        )

    def jobs(self) -> list[Row]:
        """Ten times the jobs should take at most ten times as long."""
        commands = {}
        for count in (30, 300):
            jobs = [{"src_path": str(SAMPLE), "dst_path": f"out/{n}"} for n in range(count)]
            file = self.folder / f"jobs_{count}.yaml"
            file.write_text(json.dumps({"jobs": jobs}))
            commands[f"{count} jobs"] = Command([PP_ADAPT, "batch", file, "--dry_run"])
        return self.run(commands)

    def planning(self) -> list[Row]:
        gpt = Gpt(layers=128, hidden=17408, pp=32, mp=8, sharding=4)
        fleet = self.made("sparse_fleet", partial(gpt.write, sparse=True))
        pangu = self.made(
            "sparse_pangu", partial(pangu_model.write_model, sparse=True, **pangu_model.FULL_SIZE)
        )
        size = format_bytes(pp_adaptor.peek(fleet).bytes)
        plans = {
            f"1,024 ranks, {size}, pp 32 to 16": self.adapt(fleet, "--dst_pp 16 --dry_run"),
            "openPangu at full size, 32 ranks": self.split(pangu, 32, "--dry_run"),
        }
        return self.run({name: Command(plan.words) for name, plan in plans.items()})

    def plans(self) -> list[Row]:
        """Listing hundreds of plans should take only a few times as long as reading the index."""
        source = self.made("sparse_deepseek", write_deepseek)
        return self.run(
            {
                "peek": Command([PP_ADAPT, "peek", source]),
                "plan, 2,048 GPUs": Command([PP_ADAPT, "plan", source, "--gpus", 2048]),
            }
        )

    def start(self) -> list[Row]:
        return self.run(
            {
                "import typer, numpy": Command([sys.executable, "-c", "import typer, numpy"]),
                "--help": Command([PP_ADAPT, "--help"]),
                "peek": Command([PP_ADAPT, "peek", SAMPLE]),
                "adapt": self.adapt(SAMPLE, "--dst_pp 2"),
            }
        )

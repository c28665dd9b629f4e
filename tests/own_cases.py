"""Hand-written jobs, each with a change of degrees, and with what must be told of it."""

from dataclasses import dataclass, field, replace

import pytest

from tests.rig.job import Job
from tests.support import ROOT

FAMILIES = ROOT / "tests/own_families"


@dataclass(frozen=True)
class Case:
    """A case is a job, the degrees that change, and the flags that the change needs."""

    source: Job
    changes: dict
    remedy: dict = field(default_factory=dict)
    """`remedy` says what the files cannot tell. Without one, the degrees must be enough."""

    @property
    def target(self):
        return replace(self.source, **self.changes)

    @property
    def degrees(self):
        return {f"dst_{name}": degree for name, degree in self.changes.items()}

    @property
    def family(self):
        """This is the remedy's family file, since no code says how a fused tensor is read."""
        if "family" in self.remedy:
            return {"family": self.remedy["family"]}
        return {}


def job(model, layers=6, hidden=8, **options):
    return Job(model, layers, hidden, **options)


STOCK = "layer:TransformerEncoderLayer"
CASES = {
    "stock layers": Case(job("stock_layers", segment=STOCK), {"pp": 3}),
    "stock layers in chunks": Case(
        job("stock_layers", segment=STOCK, vp=3, optimizer="lamb"), {"pp": 3, "vp": 2}
    ),
    "uniform by default": Case(job("plain_blocks", pp=4, segment="uniform"), {"pp": 3}),
    "uniform or by layer": Case(
        job("plain_blocks", segment="uniform"), {"pp": 3}, {"segment_method": "uniform"}
    ),
    "linears are the blocks": Case(
        job("linears_and_norms", segment="layer:Linear", optimizer="momentum"), {"pp": 3}
    ),
    "convnet": Case(job("convnet", segment="uniform", optimizer="momentum"), {"pp": 3}),
    "convnet sharded": Case(
        job("convnet", segment="uniform", optimizer="momentum"), {"sharding": 2}
    ),
    "resnet": Case(job("resnet", pp=3, optimizer="momentum"), {"pp": 2}),
    "alternating experts": Case(job("alternating_experts"), {"pp": 3}),
    "frozen front": Case(job("frozen_front", optimized="trainable"), {"pp": 3}),
    "frozen front sharded": Case(
        job("frozen_front", optimized="trainable"), {"sharding": 2}, {"owners": "all"}
    ),
    "frozen front sharded anew": Case(
        job("frozen_front", optimized="trainable", sharding=2), {"pp": 1, "sharding": 4}
    ),
    "decay groups": Case(job("plain_blocks", optimized="groups"), {"pp": 3}),
    "encoder and decoder": Case(
        job("encoder_decoder", 4, pp=1), {"pp": 2}, {"shared_at": "embed=0,3,6"}
    ),
    "tied between functions": Case(
        job("tied_between_functions"), {"vp": 3}, {"shared_at": "embed=1,8"}
    ),
    "albert": Case(
        job("albert", 4, pp=1, segment="uniform"), {"pp": 2}, {"shared_at": "block=1-4"}
    ),
    "names as in ERNIE": Case(job("named_as_ernie"), {"pp": 3}),
    "names like a counter's": Case(job("named_like_a_counter", pp=1), {"pp": 2}),
    "ready-made": Case(job("ready_made", pp=1, sharding=2), {"pp": 2}, {"names": "keep"}),
    "ready-made ends": Case(job("ready_made_ends"), {"pp": 3}),
    "lstm": Case(job("lstm", 4), {"pp": 4}),
    "weightless norms": Case(
        job("weightless_norms", 4, pp=4), {"pp": 2}, {"name_steps": "layer_norm=3"}
    ),
    "empty block": Case(job("padded"), {"pp": 3}, {"blocks": "1-6"}),
    "function at the end": Case(
        job("ends_in_a_function", pp=4, segment="uniform"), {"pp": 3}, {"num_entries": 9}
    ),
    "tied bias without slots": Case(job("tied_with_bias", optimizer="sgd"), {"pp": 1}),
    "qkv in thirds": Case(
        job("qkv_in_thirds", 2, 16, pp=1, mp=2),
        {"mp": 1},
        {"family": FAMILIES / "qkv_in_thirds.yaml"},
    ),
    "swiglu": Case(job("swiglu", 2, pp=1, mp=2), {"mp": 1}, {"family": FAMILIES / "swiglu.yaml"}),
    "bare parameters": Case(job("bare_parameters"), {"pp": 3}),
    "lookalikes": Case(job("lookalikes", 4, pp=1), {"pp": 2}, {"blocks": "3-6"}),
    "shared within a stage": Case(
        job("shared_within_a_stage", 4), {"pp": 3}, {"shared_at": "mixer=1,3", "blocks": "1-6"}
    ),
    "after a reference model": Case(
        job("plain_blocks", builds_twice=True), {"pp": 3}, {"model": None}
    ),
}


def each_case(*quick):
    """Parametrises a test by every case. Those that are not named run in the slow suite."""
    cases = []
    for name, case in CASES.items():
        marks = () if name in quick else pytest.mark.slow
        cases.append(pytest.param(case, id=name, marks=marks))
    return pytest.mark.parametrize("case", cases)


def function_for(target, folder):
    """Writes the file that a user would give to --model."""
    path = folder / "my_job.py"
    path.write_text(
        f"import sys\nsys.path.append({str(ROOT)!r})\n"
        "from tests.rig.job import Job\nfrom tests.rig.train import build\n\n"
        f"def model():\n    return build({target!r})\n"
    )
    return f"{path}:model"

"""An adapter as the PEFT library saves it: adapter_model.safetensors and adapter_config.json."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from ..conventions.lora import factor_of
from ..errors import InputError
from ..evidence import settle
from ..evidence.family import of_transformers
from ..families.catalog import TRANSFORMERS
from ..formats.file_kinds import is_only_for_training
from ..formats.json_file import json_file
from ..formats.output import OutputFile
from ..formats.safetensors import read_safetensors, safetensors_file
from ..model.facts import recorded
from ..model.files import PeftFiles
from ..model.job import Job
from ..model.model import WEIGHT, Model, Parameter, get_lora_settings
from ..model.notes import Notes
from ..model.request import Request
from ..model.tensor import Tensor
from .common.advice import Advice
from .common.capacity import Capacity
from .common.layout import Layout, WriteContext
from .common.side_files import read_side_files
from .common.source import Source

TENSORS, PICKLED, SETTINGS = "adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"
_PREFIX = "base_model.model."


class Peft(Layout):
    name = "peft"
    capacity = Capacity(PeftFiles)
    _tensor_files = r"adapter_model\.(safetensors|bin)|adapter_config\.json"

    def recognises_source(self, source: Source) -> bool:
        has_model = any(n.startswith("model") and ".safetensors" in n for n in source.top_names)
        return not has_model and (TENSORS in source.top_names or PICKLED in source.top_names)

    def read_checkpoint(self, source: Source) -> tuple[Model, Job]:
        if TENSORS not in source.files:
            raise InputError(
                f"{source.locate(PICKLED)}: PyTorch's pickles are not read\n"
                "Save the adapter again, with safe_serialization=True."
            )
        model, job = read_side_files(
            source, PeftFiles(), has_adapter_files=True, lora_settings_name=SETTINGS
        )
        file = source.read(TENSORS, read_safetensors, tensors=True)
        source.problems.raise_any()
        parameters = [_parameter(*pair) for pair in (file.tensors if file else {}).items()]
        family = of_transformers(model.config) if model.config else model.family
        model = replace(model, family=family, has_key_order=False)
        return settle(model, _of_peft(job), [parameters], source.hints, [])

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        job = self.capacity.rank_by_rank(model, pattern, request, notes)
        return replace(_of_peft(job), key_style=self.capacity.model_keys(request))

    def lay_out_files(self, context: WriteContext) -> Iterator[OutputFile]:
        model = context.model
        tensors = {
            self.spell_stored_key(key, model, context.job): _turned(key, parameter.main_tensor)
            for key, parameter in model.parameters()
        }
        yield safetensors_file(TENSORS, tensors, "pt")
        if settings := get_lora_settings(model):
            yield json_file(SETTINGS, settings)

    def spell_stored_key(self, key: str, model: Model, job: Job) -> str:
        if factor := factor_of(key):
            return _PREFIX + key + ".weight" * (not factor.is_of_table)
        module, _, leaf = key.rpartition(".")
        is_wrapped = any(other.startswith(f"{module}.lora_") for other in model.full_keys())
        return f"{_PREFIX}{module}.base_layer.{leaf}" if is_wrapped else _PREFIX + key

    def compose_advice(self, context: WriteContext) -> Advice:
        return Advice.from_steps(
            ["Load it onto its base model with PEFT's PeftModel.from_pretrained."]
        )

    def takes_side_file(self, name: str, context: WriteContext) -> bool:
        return not is_only_for_training(name)


def _of_peft(job: Job) -> Job:
    return job.replace_library(recorded(TRANSFORMERS))


def _turned(key: str, tensor: Tensor) -> Tensor:
    return tensor.transpose() if factor_of(key) else tensor


def _parameter(saved_key: str, tensor: Tensor) -> Parameter:
    key = saved_key.removeprefix(_PREFIX)
    if factor_of(module := key.removesuffix(".weight")):
        key = module
    else:
        key = key.replace(".base_layer.", ".")
    return Parameter(key, "", {WEIGHT: (_turned(key, tensor),)})

"""A Hugging Face folder, read and written as transformers has it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from ..conventions.config import has_both_dtype_keys, with_torch_dtype_alone
from ..errors import InputError
from ..evidence import settle
from ..evidence.family import of_transformers
from ..families.catalog import TRANSFORMERS, libraries
from ..formats.file_kinds import is_only_for_training
from ..formats.json_file import json_file, read_json
from ..formats.output import OutputFile
from ..model.facts import recorded
from ..model.files import HuggingFaceFiles
from ..model.job import Job
from ..model.model import WEIGHT, Model, Parameter
from ..model.notes import Notes
from ..model.request import Request
from .common.advice import Advice
from .common.capacity import Capacity
from .common.layout import Layout, WriteContext
from .common.shards import framework, has_shards, read_shards, shard_files
from .common.side_files import CONFIG, read_side_files
from .common.source import Source

STEM = "model"
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


class HuggingFaceLayout(Layout):
    name = "huggingface"
    capacity = Capacity(HuggingFaceFiles)
    _file_options = ("max_shard_size",)
    _tensor_files = r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?"
    _own_files = (
        r"(pytorch_model|consolidated|tf_model|flax_model|rust_model).*|.*\.(onnx|gguf|tflite)"
        r"|model(-\d+-of-\d+)?\.safetensors"
        r"|(\.git|\.cache|onnx|original|coreml|openvino)/.*"
    )

    def recognises_source(self, source: Source) -> bool:
        if source.lone_file not in (None, f"{STEM}.safetensors") or not has_shards(source, STEM):
            return False
        saved_by = framework(source, STEM)
        if saved_by is not None:
            return saved_by not in ("np", "pd", "paddle")
        keys = (source.read_if_present(CONFIG, read_json) or {}).keys()
        is_paddles = keys & {library.config_mark for library in libraries().values()}
        return f"{STEM}.safetensors" not in source.top_names or bool(keys and not is_paddles)

    def read_checkpoint(self, source: Source) -> tuple[Model, Job]:
        if not has_shards(source, STEM):
            raise InputError(f"{source}: expected {STEM}.safetensors, or an index of such files")
        model, job = read_side_files(source, HuggingFaceFiles())
        parameters = [
            Parameter(k, "", {WEIGHT: (t,)}) for k, t in read_shards(source, STEM).items()
        ]
        source.problems.raise_any()
        model = replace(model, family=of_transformers(model.config), has_key_order=False)
        job = job.replace_library(recorded(TRANSFORMERS))
        return settle(model, job, [parameters], source.hints, [])

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        job = self.capacity.rank_by_rank(model, pattern, request, notes)
        keys = self.capacity.model_keys(request)
        return replace(job.replace_library(recorded(TRANSFORMERS)), key_style=keys)

    def lay_out_files(self, context: WriteContext) -> Iterator[OutputFile]:
        tensors = {key: parameter.main_tensor for key, parameter in context.model.parameters()}
        yield from shard_files(
            STEM, tensors, parse_size(context.request.max_shard_size or "5GB"), "pt"
        )
        config = context.model.config
        if config is not None:
            if has_both_dtype_keys(config):
                config = with_torch_dtype_alone(config)
            yield json_file(CONFIG, config)

    def compose_advice(self, context: WriteContext) -> Advice:
        return Advice.from_steps(["Load with transformers' AutoModelForCausalLM.from_pretrained."])

    def takes_side_file(self, name: str, context: WriteContext) -> bool:
        return not self.is_own_file(name) and not is_only_for_training(name)


def parse_size(text: str) -> int:
    if found := _SIZE.fullmatch(str(text)):
        number, prefix, binary = found.groups("")
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise InputError(f"--max_shard_size: expected a size such as 500MB or 5GiB, found {text!r}")

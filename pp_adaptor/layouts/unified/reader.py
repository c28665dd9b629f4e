"""This module reads the unified layout, in which a Trainer saves whole tensors in safetensors.

There are up to three sets of files, each with its own file name stem and JSON index: the weights,
the master weights, and the optimizer's slots. A master weight is the float32 copy of a
half-precision weight, and is saved under the weight's key. A slot, such as Adam's `moment1_0`, is
saved under <the weight's key>/<slot>. With ignore_merge_optimizer the last two sets are *unmerged*:
each rank has saved its own state, which `unmerged_state` joins.

A role says which of a parameter's tensors is meant: the weight, the master weight or a slot. A
format tag is the word in a safetensors header that marks the weights as PyTorch's or NumPy's. The
manifest is pp-adapt.json, which an earlier conversion has left. A family is the description of an
architecture. `source.hints` holds the command-line options that describe the source. A `Fact` is a
`.value` together with how it is known, such as recorded in the files or assumed. The
tensor-parallel degree is called both tp and mp.

`source.problems` collects errors, such as those of `add_mismatch`, so that `raise_any` reports them
together. `source.add_duplicate` records two tensors that should be equal, for a later comparison.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ...conventions.config import read_config_dtype
from ...errors import NAME_THE_FAMILY, InputError, list_some
from ...evidence import infer_model_and_job
from ...evidence.family import has_paddles_keys
from ...families.catalog import load_job_family
from ...families.splits import Splits
from ...formats.json_file import read_json
from ...formats.manifest import MANIFEST, read_manifest
from ...model.dtypes import HALF
from ...model.facts import Doubt, Fact, assumed, given_or, recorded
from ...model.files import UnifiedFiles
from ...model.job import Job
from ...model.model import (
    MASTER,
    WEIGHT,
    Adapter,
    Duplicate,
    Model,
    Optimizer,
    Parameter,
    Value,
    get_lora_settings,
)
from ...model.slots import can_have_shape
from ...model.tensor import Tensor
from ..common.shards import (
    NUMPY_TAG,
    PYTORCH_TAG,
    format_index_name,
    has_shards,
    read_format_tag,
    read_shards,
    read_state_shards,
)
from ..common.side_files import (
    CONFIG,
    add_scheduler,
    find_recorded_tp,
    read_scheduler,
    read_side_files,
)
from ..common.source import Source
from ..common.turned_weights import require_transposed_sublayers, transpose_weights
from .tied_head import mend_tied_head
from .unmerged_files import list_rank_files, read_unmerged_state
from .unmerged_state import join_unmerged_state

MODEL_STEM = "model"
LORA_STEM = "peft_model"
OPTIMIZER_STEM = "optimizer"
MASTERS_STEM = "master_weights"
HAS_MASTERS_FIELD = "master_weights"
"""This field of the optimizer's index says whether the job trains master weights."""

_Tensors = dict[str, Tensor]


@dataclass
class UnifiedTensors:
    """These are the tensors of the layout's three sets of files, by their keys in those files."""

    weights: _Tensors = field(default_factory=dict)
    masters: _Tensors = field(default_factory=dict)
    slots: _Tensors = field(default_factory=dict)

    @property
    def has_half_weights(self) -> bool:
        return any(tensor.dtype in HALF for tensor in self.weights.values())

    def list_optimizer_state(self) -> _Tensors:
        """Returns the slots and the master weights, all under <the weight's key>/<role>."""
        masters = {f"{key}/{MASTER}": tensor for key, tensor in self.masters.items()}
        return self.slots | masters


def is_unified_checkpoint(source: Source) -> bool:
    """Returns whether the source is in this layout, and is not a Hugging Face folder."""
    names = source.top_names
    if format_index_name(OPTIMIZER_STEM) in names or format_index_name(MASTERS_STEM) in names:
        return True
    is_folder = not source.lone_file  # The user may have given a single file instead.
    if has_shards(source, LORA_STEM) and is_folder:
        return True
    if format_index_name(MODEL_STEM) not in names:
        return False
    return read_format_tag(source, MODEL_STEM) == NUMPY_TAG or _has_paddle_weights(source)


def _has_paddle_weights(source: Source) -> bool:
    """Returns whether the manifest or the keys show Paddle's weights, whatever their tag says.

    PaddleFormers tags its own weights as PyTorch's, even under keys that transformers lacks.
    """
    manifest = source.read_if_present(MANIFEST, read_json) or {}
    if manifest.get("layout") == UnifiedFiles.layout:
        return True
    index = source.read_if_present(format_index_name(MODEL_STEM), read_json) or {}
    weight_map = index.get("weight_map")
    config = source.read_if_present(CONFIG, read_json)
    return isinstance(weight_map, dict) and has_paddles_keys(weight_map, config)


def read_unified_checkpoint(source: Source) -> tuple[Model, Job]:
    """Returns the source's model, with its tensors indexed but not loaded, and its job."""
    has_lora_files = has_shards(source, LORA_STEM)
    model, job = read_side_files(source, UnifiedFiles(), has_adapter_files=has_lora_files)
    job = replace(job, runs_trainer=True)
    optimizer_index = _read_optimizer_index(source)

    weights, format_tag = _read_weights(source, model, job)
    if weights and optimizer_index is not None and _is_unmerged(optimizer_index, source):
        tensors = _read_unmerged_training_state(source, weights, optimizer_index, model, job)
        # This index does not say whether the job trains master weights, but its files show it.
        optimizer_index = {HAS_MASTERS_FIELD: bool(tensors.masters) and tensors.has_half_weights}
    else:
        tensors = _read_training_state(source, weights, has_optimizer=optimizer_index is not None)
    parameters = _assemble_parameters(tensors, source)

    has_half_weights = tensors.has_half_weights
    trains_masters = False
    if optimizer_index is not None:
        trains_masters = bool(optimizer_index.get(HAS_MASTERS_FIELD))
        # Only half-precision weights need master weights, so only then is their file required.
        if trains_masters and has_half_weights and not tensors.masters:
            source.problems.add(
                f"{source.locate(format_index_name(MASTERS_STEM))}: the file is missing"
            )
        optimizer = Optimizer(omits_masters=has_half_weights and not trains_masters)
        model = replace(model, optimizer=optimizer)
    model = add_scheduler(model, read_scheduler(source), source)
    source.problems.raise_any()

    model, job = _complete_model_and_job(model, job, parameters, format_tag, source)
    if trains_masters and not has_half_weights:  # Only the master weights were saved.
        model = _derive_weights_from_masters(model, job)
    return model, job


def _complete_model_and_job(
    model: Model, job: Job, parameters: list[Parameter], format_tag: str | None, source: Source
) -> tuple[Model, Job]:
    """Puts the parameters into the model's layers, and infers what the files do not record."""
    files = replace(
        job.files, weights_format=format_tag or None, has_adapter_files=isinstance(model, Adapter)
    )
    job = replace(job, files=files).replace_parallelism(mp=_find_lora_tp(model, source))
    inferred = _infer_from_parameters(parameters, model, job, source, source.duplicates)
    if mended := mend_tied_head(parameters, *inferred):
        inferred = _infer_from_parameters(mended, model, job, source, source.duplicates)
    model, job = inferred
    if job.mp.value > 1:  # Only a LoRA is saved in tp parts.
        model = _split_lora_into_tp_parts(model, job, source)
    return model, job


def _read_optimizer_index(source: Source) -> dict[str, Any] | None:
    """Returns the index of the optimizer's files, if any, and refuses state that is unusable."""
    index_path = source.locate(format_index_name(OPTIMIZER_STEM))
    index = source.read_if_present(format_index_name(OPTIMIZER_STEM), read_json)
    if index is not None and index.get("ckpt_quant_stage", "O0") != "O0":
        raise InputError(
            f"{index_path}: the optimizer state is quantised "
            f"(ckpt_quant_stage {index['ckpt_quant_stage']}), and cannot be re-laid exactly\n"
            "Save with ckpt_quant_stage O0."
        )
    # A name without a rank or a number could as well be that of the one file of a merged save.
    rank_names = [file.name for file in list_rank_files(source) if file.ranks or file.number]
    if index is None:
        if rank_names or any(name.startswith("optimizer-") for name in source.top_names):
            source.problems.add(f"{index_path}: the file is missing")
    elif rank_names and not _is_unmerged(index, source):
        raise InputError(
            f"{index_path}: it lists merged optimizer state, but {list_some(rank_names, 2)} were "
            "saved with ignore_merge_optimizer\nKeep one save in a folder."
        )
    return index


def _is_unmerged(optimizer_index: dict[str, Any], source: Source) -> bool:
    """Returns whether each rank has saved its own state. The Trainer goes by the index too."""
    return "weight_map" not in optimizer_index and bool(list_rank_files(source))


def _read_weights(source: Source, model: Model, job: Job) -> tuple[_Tensors | None, str | None]:
    """Returns the weights in Paddle's shapes, and the format tag of a full model's files.

    The weights are None if the job has saved only master weights.
    """
    if has_shards(source, LORA_STEM):
        weights = read_shards(source, LORA_STEM)
        source.problems.raise_any()
        return weights, None
    if has_shards(source, MASTERS_STEM) and not has_shards(source, MODEL_STEM):
        return None, None

    weights = read_shards(source, MODEL_STEM)
    format_tag = read_format_tag(source, MODEL_STEM)
    source.problems.raise_any()
    if format_tag == PYTORCH_TAG:
        sublayers = require_transposed_sublayers(weights, model, job, source)
        weights = transpose_weights(weights, sublayers)
    return weights, format_tag


def _read_training_state(
    source: Source, weights: _Tensors | None, has_optimizer: bool
) -> UnifiedTensors:
    """Returns the weights together with their master weights and slots.

    Where no weights were saved, the master weights stand in for them.
    """
    masters = {}
    if has_shards(source, MASTERS_STEM):
        masters = read_state_shards(source, MASTERS_STEM, weights or {})
    if weights is None:
        weights = masters
    slots = {}
    if has_optimizer:
        slots = read_state_shards(source, OPTIMIZER_STEM, weights)
    source.problems.raise_any()
    return UnifiedTensors(weights, masters, slots)


def _read_unmerged_training_state(
    source: Source, weights: _Tensors, optimizer_index: dict[str, Any], model: Model, job: Job
) -> UnifiedTensors:
    """Returns the weights with the whole master weights and slots that the ranks' files make up."""
    state = read_unmerged_state(source, optimizer_index)
    source.claimed_files[format_index_name(OPTIMIZER_STEM)] = None
    # The weights alone show the family, which says how the ranks' parts are joined.
    parameters = [Parameter(key, "", {WEIGHT: (weight,)}) for key, weight in weights.items()]
    bare_model, bare_job = _infer_from_parameters(parameters, model, job, source, duplicates=[])
    if mended := mend_tied_head(parameters, bare_model, bare_job):
        weights = {parameter.key: parameter.main_tensor for parameter in mended}
        bare_model, bare_job = _infer_from_parameters(mended, model, job, source, duplicates=[])

    tensors = UnifiedTensors(weights)
    whole_state = join_unmerged_state(state, weights, bare_model, bare_job, source)
    for (key, role), tensor in whole_state.items():
        if role == MASTER:
            tensors.masters[key] = tensor
        else:
            tensors.slots[f"{key}/{role}"] = tensor
    return tensors


def _infer_from_parameters(
    parameters: list[Parameter], model: Model, job: Job, source: Source, duplicates: list[Duplicate]
) -> tuple[Model, Job]:
    model = replace(model, has_key_order=False)  # The keys may not be in the state dict's order.
    stages = [parameters]  # The files show no pipeline, so the whole model is one stage.
    return infer_model_and_job(model, job, stages, source.hints, duplicates)


def _assemble_parameters(tensors: UnifiedTensors, source: Source) -> list[Parameter]:
    """Returns each weight with its master weight and slots, and reports state that fits none."""
    weights = tensors.weights
    states: dict[str, dict[str, Value]] = {key: {WEIGHT: (weights[key],)} for key in weights}
    for state_key, tensor in tensors.list_optimizer_state().items():
        key, _, role = state_key.rpartition("/")
        weight = weights.get(key)
        if weight is None or not can_have_shape(role, tensor.shape, weight.shape):
            source.add_mismatch(
                f"{source}: {state_key} is {tensor}, but its weight is {weight or 'missing'}"
            )
        elif role == MASTER and weight.dtype not in HALF:
            # A float32 weight has no master weight, so the Trainer saves a plain copy instead.
            source.add_duplicate(f"the master weight of {key}", weight, tensor)
        else:
            states[key][role] = (tensor,)
    parameters = [Parameter(key, name="", state=state) for key, state in states.items()]
    _report_missing_state(parameters, source)
    return parameters


def _report_missing_state(parameters: list[Parameter], source: Source) -> None:
    """Reports each trained parameter that lacks a slot or a master weight that others have.

    In the other layouts, a job would restart such state and say nothing.
    """
    all_roles: set[str] = set()
    for parameter in parameters:
        all_roles.update(parameter.state)
    for parameter in parameters:
        missing_roles = all_roles - parameter.state.keys()
        if parameter.main_tensor.dtype not in HALF:
            missing_roles.discard(MASTER)
        is_optimized = bool(parameter.slots)  # A frozen parameter has no slots.
        if is_optimized and missing_roles:
            source.add_mismatch(
                f"{source}: {parameter.key} lacks {list_some(sorted(missing_roles))}"
            )


def _find_lora_tp(model: Model, source: Source) -> Fact[int]:
    """Returns the tensor degree at which a LoRA was saved. For a full model it is 1."""
    settings = get_lora_settings(model)
    # A LoRA's config records its tp. A full model has no LoRA settings, and so comes out as 1.
    if settings or not has_shards(source, LORA_STEM):
        tp = find_recorded_tp(settings)
        return recorded(tp) if tp > 1 else assumed(1)

    # This LoRA has no config. Its tp comes from --src_mp, or else from the manifest of the
    # conversion that wrote these unified files, or else is assumed to be 1.
    manifest = source.read_if_present(MANIFEST, read_manifest)
    if manifest and manifest.layout == UnifiedFiles.layout and not source.hints.src_mp:
        return recorded(manifest.degrees.get("mp", 1))
    default = assumed(
        1,
        "the LoRA, which has no config, was saved at tp=1, which decides the order in its "
        "fused tensors",
        "If not, pass --src_mp.",
    )
    return given_or(source.hints.src_mp, default)


def _split_lora_into_tp_parts(lora: Model, job: Job, source: Source) -> Model:
    """Returns the LoRA with each tensor cut back into the parts of the tp ranks.

    The Trainer saves those parts side by side. It does not reorder a fused tensor, such as that
    of gate and up, as it does for a full model.
    """
    splits = Splits(lora, load_job_family(lora, job))
    tp = job.mp.value

    def split_parameter(key: str, parameter: Parameter) -> Parameter:
        split = splits.find_split(key, parameter)
        if split is None:
            raise InputError(f"{source}: no family tells how tp split {key}\n{NAME_THE_FAMILY}")
        if split.axis is not None and parameter.shape[split.axis] % tp != 0:
            raise InputError(f"{key} is {parameter.main_tensor}, which is not {tp} equal parts")
        return replace(parameter, axis=split.axis).split_into_parts(tp)

    return lora.map_parameters(split_parameter)


def _derive_weights_from_masters(model: Model, job: Job) -> Model:
    """Returns the model with half-precision weights that are cast from its master weights.

    With skip_save_model_weight the Trainer saves only the master weights, which until here have
    stood in for the weights. Their dtype is taken from the config, and `model.caveat` records that
    assumption. If the config has no half-precision dtype, nothing is cast, and the caveat is marked
    as contradicted, so that nothing may rely on these weights.
    """
    dtype = read_config_dtype(model.config or {})
    if dtype not in HALF:
        caveat = Doubt(
            "the checkpoint holds master weights but no weights",
            "Pass --config with their dtype.",
            is_contradicted=True,
        )
        return replace(model, caveat=caveat)
    family = load_job_family(model, job)

    def derive_weight(key: str, parameter: Parameter) -> Parameter:
        match = family.match(key) if family else None
        # A job trains some weights in float32 whatever the model's dtype, such as MoE routers.
        stays_float32 = match is not None and match.rule.float32
        (master,) = parameter.state[WEIGHT]
        # A tensor that is not float32 is no true master weight, so it is not cast either.
        if master.dtype != "float32" or stays_float32:
            return parameter
        state = parameter.state | {WEIGHT: (master.cast(dtype),)}
        if parameter.is_trained:
            state[MASTER] = (master,)
        return replace(parameter, state=state)

    caveat = Doubt(
        f"the weights are the master weights as {dtype}, routers apart",
        "If not, pass --config with their dtype.",
    )
    return replace(model.map_parameters(derive_weight), caveat=caveat)

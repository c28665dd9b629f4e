"""PaddleFormers' mapping statements, run by Paddle's loader, for the models that PaddleFleet builds
as well as for its own.

Run with the Python of requirements/paddleformers.txt. Each line of stdin is a JSON list:

["load", LIBRARY, TP, HUGGING_FACE_DIR, DIR, OUT]
    Loads the folder by the statements, for the config in DIR, and saves a flex checkpoint.
["logits", TP, DIR, OUT.npy]
    Runs PaddleFormers' own class on a flex checkpoint.
["publish", {the config}, OUT]
    Saves a random model as a Hugging Face folder, by the statements that lead there.
["draft", MODEL_TYPE, HUGGING_FACE_DIR]
    Gives the draft of a family file.
["models"]
    Gives the model types that have statements.
"""

import json
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.peers import formers_job, formers_models

# isort: split
import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import sequence_parallel_utils

from pp_adaptor.conventions.patterns import mask_numbers
from tests.peers.line_server import serve
from tools import draft_family, formers_statements
from tools.statement_tracing import trace_statements

# verify --run has a placeholder for this module, and here its statements are wanted.
del sys.modules["paddleformers.transformers.qwen3_vl.modeling_fleet"]
formers_statements.stand_in_for_paddlefleet()
# ERNIE's resampler asks for a kernel that CPUs lack, and no model is run here.
sequence_parallel_utils.is_fused_matmul_bias_supported = lambda: True

# By its source, PaddleFleet splits these tensors and no others. It splits no routed expert.
FLEETS_AXES = {
    "qkv_proj.weight": 1,
    "qkv_proj.bias": 0,
    "up_gate_proj.weight": 1,
    "up_gate_proj.bias": 0,
    "in_proj.weight": 1,
    "eh_proj.weight": 1,
    "o_proj.weight": 0,
    "out_proj.weight": 0,
    "down_proj.weight": 0,
    "conv1d.weight": 0,
    "self_attn.dt_bias": 0,
    "self_attn.A_log": 0,
    "embed_tokens.weight": 0,
    "lm_head.weight": 0,
}


def make_fleets_blank(key, shape, dtype):
    """Returns this rank's part of a tensor of PaddleFleet's, without values."""
    local_shape = list(shape)
    offset = [0] * len(shape)
    axis = FLEETS_AXES.get(".".join(key.split(".")[-2:]))
    if axis is not None and ".experts." not in key:
        local_shape[axis] //= dist.get_world_size()
        offset[axis] = local_shape[axis] * dist.get_rank()
    blank = paddle.zeros(local_shape, dtype)
    return dist.ShardedWeight(key, blank, tuple(local_shape), tuple(shape), tuple(offset))


def prepare_fleets_load(settings, like):
    """Returns blank tensors of the whole shapes in `like`, and the statements that fill them."""
    statements = formers_statements.collect_statements(settings["model_type"], settings)
    # Some statements take for granted that the model is bfloat16, and this one is float32.
    lines = [line.replace(", dtype='bfloat16'", "") for line in statements["paddlefleet"]]
    metadata = paddle.load(str(Path(like, "model_state", "0.metadata")))
    state = {
        key: make_fleets_blank(key, boxes[0].global_shape, boxes[0].dtype)
        for key, boxes in metadata.state_dict_metadata.items()
    }
    # The loader does not mind a statement whose result nothing takes.
    if lacking_keys := trace_statements(lines).keys() - set(map(mask_numbers, state)):
        raise ValueError(f"the files lack {sorted(lacking_keys)}")
    return state, lines


def load(library, published, like, out):
    settings = json.loads(Path(like, "config.json").read_text())
    ranks = formers_models._join_tensor_ranks()
    if library == "paddlefleet":
        state, lines = prepare_fleets_load(settings, like)
    else:
        model_class = formers_statements.list_model_classes(settings["model_type"])[0]
        if "moe_num_experts" in settings:  # ERNIE's jobs deal their experts to the tensor ranks.
            ranks["moe_group"] = "mp"
        model = model_class(formers_models.config_for(settings, **ranks))
        state = model.sharded_state_dict()
        lines = model._gen_aoa_config(model.config)["aoa_statements"]
    statements = {"aoa_statements": lines}
    dist.load_state_dict(state, str(published), aoa_config=statements, safetensors=True)
    dist.save_state_dict(state, str(Path(out, "model_state")))


def save_logits(folder, out):
    settings = json.loads(Path(folder, "config.json").read_text())
    ranks = formers_models._join_tensor_ranks()
    model_class = formers_statements.list_model_classes(settings["model_type"])[0]
    model = model_class(formers_models.config_for(settings, tensor_parallel_output=False, **ranks))
    dist.load_state_dict(model.sharded_state_dict(), str(Path(folder, "model_state")))
    formers_models._save_logits(model, out)


def publish(settings, out):
    model_class = formers_statements.list_model_classes(settings["model_type"])[0]
    model = model_class(formers_models.config_for(settings))
    formers_models.randomise(model, seed=0)
    model.save_pretrained(out, save_checkpoint_format="flex_checkpoint")
    Path(out, "config.json").write_text(json.dumps(settings))


def answer(request):
    command, *arguments = request
    if command == "models":
        return formers_statements.list_models_with_statements()
    if command == "draft":
        return draft_family.draft_from_library(*arguments)
    if command == "logits":
        tp, folder, out = arguments
        return formers_job.on_ranks(tp, partial(save_logits, folder, out))
    if command == "publish":
        return formers_job.on_ranks(1, partial(publish, *arguments))
    library, tp, published, like, out = arguments
    model_type = json.loads(Path(like, "config.json").read_text())["model_type"]
    formers_statements.list_model_classes(model_type)  # The ranks then inherit the imports.
    copy = formers_models.scratch_copy(published)
    return formers_job.on_ranks(tp, partial(load, library, copy, like, out))


if __name__ == "__main__":
    serve(answer)

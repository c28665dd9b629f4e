"""Cut a model's weights for one tensor-parallel rank, with PaddleNLP's own mappings."""

import copy


def split_for_rank(model, degree, rank):
    config = copy.deepcopy(model.config)
    _refuse_unmapped(config)
    config.tensor_parallel_degree = degree
    config.tensor_parallel_rank = rank
    state = model.state_dict()
    actions = model.get_tensor_parallel_convert_actions(config, state.keys(), ignore_error=True)

    # A mapping may name only one key of a tied tensor, as GPT's does.
    cuts = {state[key].name: action for key, action in actions.items() if key in state}
    parts = {}
    for key, tensor in state.items():
        parts[key] = tensor.numpy()
        if tensor.name in cuts:
            parts[key] = cuts[tensor.name](parts[key])
    return parts


def _refuse_unmapped(config):
    if config.model_type.startswith("ernie4_5"):
        raise SystemExit("PaddleFormers has no tensor-parallel mappings for ERNIE 4.5")
    if config.model_type == "qwen2_moe" and config.fuse_attention_qkv:
        raise SystemExit("PaddleNLP's mappings for Qwen2-MoE leave out its fused tensors")

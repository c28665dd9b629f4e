"""Run PaddleFormers' ERNIE 4.5 without its GPU-only kernels.

In a MoE block, the router and the experts stay the library's. Choosing the experts
and summing their outputs is restated here, with no limit on capacity.
"""

from functools import partial

import paddle


def avoid_gpu_kernels(model):
    for layer in model.sublayers():
        if type(layer).__name__ == "RMSNorm":
            layer.config.fuse_rms_norm = False
        if type(layer).__name__ == "Ernie4_5_MoeSparseMoeBlock":
            layer.forward = partial(_run_every_expert, layer)


def _run_every_expert(block, hidden, *_args, **_kwargs):
    tokens = hidden.reshape([-1, hidden.shape[-1]])
    router_logits, _, router_loss = block.gate(tokens, transform_weight=False)
    scores = block.gate.act(router_logits)

    # The correction bias affects which experts are chosen, but not their weights.
    ranking = scores + block.moe_statics.e_score_correction_bias[0]
    lowest_chosen = ranking.topk(block.k)[0][:, -1:]
    weights = scores * (ranking >= lowest_chosen).astype(scores.dtype)
    weights /= weights.sum(axis=-1, keepdim=True)

    outputs = [weights[:, j : j + 1] * expert(tokens) for j, expert in enumerate(block.experts)]
    if block.shared_experts is not None:
        outputs.append(block.shared_experts(tokens))
    return paddle.add_n(outputs).reshape(hidden.shape), weights, router_loss, router_logits

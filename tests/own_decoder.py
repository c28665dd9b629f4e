"""A model of a user's own, which has the keys of a library's decoder and none of its code."""

import paddle
from paddle import nn

from tests.decoders import HEAD, HEADS, HIDDEN, KV_HEADS, VOCABULARY, WIDTH


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias_attr=False)


def bare_weight(*shape):
    layer = nn.Layer()
    layer.weight = paddle.create_parameter(shape, "float32")
    return layer


class Attention(nn.Layer):
    def __init__(self, is_fused):
        super().__init__()
        if is_fused:
            self.qkv_proj = linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD)
        else:
            self.q_proj = linear(HIDDEN, HEADS * HEAD)
            self.k_proj = linear(HIDDEN, KV_HEADS * HEAD)
            self.v_proj = linear(HIDDEN, KV_HEADS * HEAD)
        self.o_proj = linear(HEADS * HEAD, HIDDEN)


class Mlp(nn.Layer):
    def __init__(self, gate_and_up):
        super().__init__()
        if gate_and_up:
            self.add_sublayer(gate_and_up, linear(HIDDEN, 2 * WIDTH))
        else:
            self.gate_proj = linear(HIDDEN, WIDTH)
            self.up_proj = linear(HIDDEN, WIDTH)
        self.down_proj = linear(WIDTH, HIDDEN)


class Block(nn.Layer):
    def __init__(self, fuses_qkv, gate_and_up):
        super().__init__()
        self.self_attn = Attention(fuses_qkv)
        self.mlp = Mlp(gate_and_up)
        self.input_layernorm = bare_weight(HIDDEN)
        self.post_attention_layernorm = bare_weight(HIDDEN)


class Decoder(nn.Layer):
    """`gate_and_up` names the MLP's fused sublayer, if it has one."""

    def __init__(self, fuses_qkv=False, gate_and_up="", head_shape=(VOCABULARY, HIDDEN)):
        super().__init__()
        self.model = nn.Layer()
        self.model.embed_tokens = nn.Embedding(VOCABULARY, HIDDEN)
        self.model.layers = nn.LayerList([Block(fuses_qkv, gate_and_up) for _ in range(2)])
        self.model.norm = bare_weight(HIDDEN)
        self.lm_head = bare_weight(*head_shape)


def build_fused():
    return Decoder(fuses_qkv=True)

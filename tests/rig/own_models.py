"""Pipelines as people write them by hand, of which the files do not show everything.

Like the zoo's, each maps (layers, hidden) to the list that PipelineLayer takes.
"""

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, SharedLayerDesc

from tests.rig import zoo
from tests.rig.zoo import SEQ, VOCAB


def add_to_zoo(function):
    zoo.MODELS[function.__name__] = function
    return function


class Block(nn.Layer):
    def __init__(self, hidden, weight_name=None, bias_name=None):
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.fc2 = nn.Linear(hidden, hidden)
        self.fc1 = nn.Linear(hidden, hidden, weight_name, bias_name)

    def forward(self, x):
        return x + self.fc2(F.gelu(self.fc1(self.norm(x))))


class Head(nn.Layer):
    def __init__(self, hidden):
        super().__init__()
        self.proj = nn.Linear(hidden, VOCAB)

    def forward(self, x):
        return self.proj(x)


def blocks(count, hidden, kind=Block):
    return [LayerDesc(kind, hidden) for _ in range(count)]


def between_table_and_head(middle, hidden):
    return [LayerDesc(nn.Embedding, VOCAB, hidden), *middle, LayerDesc(Head, hidden)]


@add_to_zoo
def plain_blocks(layers, hidden):
    return between_table_and_head(blocks(layers, hidden), hidden)


@add_to_zoo
def ends_in_a_function(layers, hidden):
    return [*plain_blocks(layers, hidden), F.log_softmax]


@add_to_zoo
def stock_layers(layers, hidden):
    return [
        LayerDesc(nn.Embedding, VOCAB, hidden),
        LayerDesc(nn.Dropout, 0.0),
        *(LayerDesc(nn.TransformerEncoderLayer, hidden, 2, hidden, 0.0) for _ in range(layers)),
        LayerDesc(nn.LayerNorm, hidden),
        LayerDesc(nn.Linear, hidden, VOCAB),
    ]


@add_to_zoo
def linears_and_norms(layers, hidden):
    entries = [LayerDesc(nn.Embedding, VOCAB, hidden)]
    for _ in range(layers - 1):
        entries += [LayerDesc(nn.Linear, hidden, hidden), LayerDesc(nn.LayerNorm, hidden)]
        entries.append(LayerDesc(nn.Tanh))
    return [*entries, LayerDesc(nn.Linear, hidden, VOCAB)]


def as_image(ids):
    return F.one_hot(ids, VOCAB).unsqueeze(1)


def between_image_and_head(middle):
    return [as_image, *middle, lambda x: x.mean(1), LayerDesc(nn.Linear, VOCAB, VOCAB)]


@add_to_zoo
def convnet(layers, hidden):
    entries = []
    for channels in (1, 2, 2, 2):
        entries.append(LayerDesc(nn.Conv2D, channels, 2, 3, padding=1))
        entries += [LayerDesc(nn.BatchNorm2D, 2), LayerDesc(nn.ReLU)]
    return between_image_and_head(entries)


class ResBlock(nn.Layer):
    """Only a block that changes the width has a downsample."""

    def __init__(self, n_in, n_out):
        super().__init__()
        self.conv = nn.Conv2D(n_in, n_out, 3, padding=1, bias_attr=False)
        self.bn = nn.BatchNorm2D(n_out)
        self.downsample = None
        if n_in != n_out:
            conv = nn.Conv2D(n_in, n_out, 1, bias_attr=False)
            self.downsample = nn.Sequential(conv, nn.BatchNorm2D(n_out))

    def forward(self, x):
        output = self.bn(self.conv(x))
        shortcut = self.downsample(x) if self.downsample else x
        return F.relu(output + shortcut)


@add_to_zoo
def resnet(layers, hidden):
    widths = [(2, 2), (2, 2), (2, 3), (3, 3), (3, 4), (4, 4)]
    stem = LayerDesc(nn.Conv2D, 1, 2, 3, padding=1)
    return between_image_and_head([stem, *(LayerDesc(ResBlock, *pair) for pair in widths)])


class MoEBlock(nn.Layer):
    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.gate = nn.Linear(hidden, 2, bias_attr=False)
        self.experts = nn.LayerList([nn.Linear(hidden, hidden) for _ in range(2)])
        self.register_buffer("expert_bias", paddle.rand([2]))

    def forward(self, x):
        normed = self.norm(x)
        share = F.softmax(self.gate(normed) + self.expert_bias)
        outputs = (F.tanh(expert(normed)) for expert in self.experts)
        return x + sum(share[..., n : n + 1] * output for n, output in enumerate(outputs))


@add_to_zoo
def alternating_experts(layers, hidden):
    kinds = (Block, MoEBlock)
    middle = [LayerDesc(kinds[n % 2], hidden) for n in range(layers)]
    return between_table_and_head(middle, hidden)


def make_frozen_class(kind):
    class Frozen(kind):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            for parameter in self.parameters():
                parameter.stop_gradient = True

    Frozen.__name__ = kind.__name__
    return Frozen


@add_to_zoo
def frozen_front(layers, hidden):
    front = [
        LayerDesc(make_frozen_class(nn.Embedding), VOCAB, hidden),
        LayerDesc(make_frozen_class(Block), hidden),
    ]
    return [*front, *blocks(layers - 1, hidden), LayerDesc(Head, hidden)]


class NormedTable(nn.Layer):
    """The ids ride along in one more channel, for the decoder."""

    def __init__(self, hidden):
        super().__init__()
        self.table = nn.Embedding(VOCAB, hidden)
        self.norm = nn.LayerNorm(hidden)

    weight = property(lambda self: self.table.weight)
    gamma = property(lambda self: self.norm.weight)
    beta = property(lambda self: self.norm.bias)

    def forward(self, ids):
        return paddle.concat([self.norm(self.table(ids)), ids.unsqueeze(-1).astype("float32")], -1)


class CarryingBlock(Block):
    def forward(self, x):
        return paddle.concat([super().forward(x[..., :-1]), x[..., -1:]], -1)


def decoder_input(table, x):
    again = table(x[..., -1].detach().round().astype("int64"))
    return paddle.concat([x[..., :-1] + again[..., :-1], again[..., -1:]], -1)


def tied_logits(table, x):
    return paddle.matmul(x[..., : table.weight.shape[1]], table.weight, transpose_y=True)


@add_to_zoo
def encoder_decoder(layers, hidden):
    def use(function=None):
        return SharedLayerDesc("embed", NormedTable, function, ["weight", "gamma", "beta"], hidden)

    encoder = blocks(layers // 2, hidden, CarryingBlock)
    decoder = blocks(layers // 2, hidden, CarryingBlock)
    return [use(), *encoder, use(decoder_input), *decoder, use(tied_logits)]


@add_to_zoo
def tied_between_functions(layers, hidden):
    def use(function=None):
        return SharedLayerDesc("embed", nn.Embedding, function, "weight", VOCAB, hidden)

    middle = [use(), *blocks(layers, hidden), use(tied_logits)]
    return [lambda ids: ids.reshape([-1, SEQ]), *middle, F.log_softmax]


class TableWithBias(nn.Embedding):
    """As in BERT, the output bias lies in the shared layer, and only the last stage uses it."""

    def __init__(self, hidden):
        super().__init__(VOCAB, hidden)
        self.out_bias = self.create_parameter([VOCAB], is_bias=True)


@add_to_zoo
def tied_with_bias(layers, hidden):
    def use(function=None):
        return SharedLayerDesc("embed", TableWithBias, function, "weight", hidden)

    head = use(lambda table, x: tied_logits(table, x) + table.out_bias)
    return [use(), *blocks(layers, hidden), head]


class AlbertBlock(nn.Linear):
    def forward(self, x):
        return x + F.tanh(super().forward(x))


@add_to_zoo
def albert(layers, hidden):
    use = ("block", AlbertBlock, None, ["weight", "bias"], hidden, hidden)
    return between_table_and_head([SharedLayerDesc(*use) for _ in range(layers)], hidden)


def list_entries_with_names(stem, layers, hidden):
    names = ((f"{stem.format(n)}.w_0", f"{stem.format(n)}.b_0") for n in range(layers))
    return between_table_and_head([LayerDesc(Block, hidden, *pair) for pair in names], hidden)


@add_to_zoo
def named_as_ernie(layers, hidden):
    return list_entries_with_names("encoder_layer_{}_ffn_fc_0", layers, hidden)


@add_to_zoo
def named_like_a_counter(layers, hidden):
    return list_entries_with_names("fc_{}", layers, hidden)


@add_to_zoo
def ready_made(layers, hidden):
    return [nn.Embedding(VOCAB, hidden), *(Block(hidden) for _ in range(layers)), Head(hidden)]


@add_to_zoo
def ready_made_ends(layers, hidden):
    table = nn.Embedding(VOCAB, hidden)
    return [table, *blocks(layers, hidden), nn.LayerNorm(hidden), nn.Linear(hidden, VOCAB)]


class LSTMBlock(nn.Layer):
    def __init__(self, hidden):
        super().__init__()
        self.rnn = nn.LSTM(hidden, hidden)
        self.fc = nn.utils.weight_norm(nn.Linear(hidden, hidden))

    def forward(self, x):
        return x + self.fc(self.rnn(x)[0])


@add_to_zoo
def lstm(layers, hidden):
    return between_table_and_head(blocks(layers, hidden, LSTMBlock), hidden)


class DiTBlock(Block):
    """Its first and last norms have no weights, but take numbers."""

    def __init__(self, hidden):
        first = nn.LayerNorm(hidden, weight_attr=False, bias_attr=False)
        super().__init__(hidden)
        self.first_norm = first
        self.last_norm = nn.LayerNorm(hidden, weight_attr=False, bias_attr=False)


@add_to_zoo
def weightless_norms(layers, hidden):
    middle = [*blocks(layers, hidden, DiTBlock), LayerDesc(nn.LayerNorm, hidden)]
    return between_table_and_head(middle, hidden)


class EmptyBlock(nn.Layer):
    def forward(self, x):
        return x


@add_to_zoo
def padded(layers, hidden):
    """As in ERNIE 4.5, an empty block makes the count one that pp divides."""
    return between_table_and_head([*blocks(layers - 1, hidden), LayerDesc(EmptyBlock)], hidden)


class AttentionInThirds(zoo.GPTAttention):
    def forward(self, x):
        thirds = paddle.split(self.qkv_proj(x), 3, axis=-1)
        return self.out_proj(zoo.attend(*(t.reshape([0, 0, -1, self.head]) for t in thirds)))


class ThirdsBlock(zoo.GPTBlock):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.self_attn.__class__ = AttentionInThirds


@add_to_zoo
def qkv_in_thirds(layers, hidden):
    middle = blocks(layers, hidden, ThirdsBlock)
    return [LayerDesc(zoo.Embeddings, hidden), *middle, LayerDesc(zoo.Head, hidden)]


class SwiGLUBlock(nn.Layer):
    def __init__(self, hidden):
        super().__init__()
        self.linear1 = zoo.column(hidden, 4 * hidden)
        self.linear2 = zoo.row(2 * hidden, hidden)

    def forward(self, x):
        gate, up = paddle.chunk(self.linear1(x), 2, axis=-1)
        return x + self.linear2(F.silu(gate) * up)


@add_to_zoo
def swiglu(layers, hidden):
    middle = blocks(layers, hidden, SwiGLUBlock)
    return [LayerDesc(zoo.Tokens, hidden), *middle, LayerDesc(zoo.Head, hidden)]


class ScaledBlock(Block):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.scale = nn.Parameter(paddle.ones([hidden]))

    def forward(self, x):
        return super().forward(x) * self.scale


@add_to_zoo
def bare_parameters(layers, hidden):
    return between_table_and_head(blocks(layers, hidden, ScaledBlock), hidden)


class Adapter(Block):
    """It has a block's sublayers, but a cut by layer does not count it."""


@add_to_zoo
def lookalikes(layers, hidden):
    return between_table_and_head([*blocks(2, hidden, Adapter), *blocks(layers, hidden)], hidden)


@add_to_zoo
def shared_within_a_stage(layers, hidden):
    use = ("mixer", AlbertBlock, None, ["weight", "bias"], hidden, hidden)
    first, *rest = blocks(layers, hidden)
    middle = [SharedLayerDesc(*use), first, SharedLayerDesc(*use), *rest]
    return between_table_and_head(middle, hidden)

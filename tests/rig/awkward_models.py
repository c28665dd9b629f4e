"""Pipeline models that break, or nearly break, the guesses that a conversion has to make."""

import copy

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, SharedLayerDesc

from tests.rig import zoo
from tests.rig.zoo import VOCAB, Head, MLPBlock, Tokens


class HiddenNumberBlock(nn.Layer):
    """Ends in a sublayer that takes a name number and has no tensors."""

    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.dense = nn.Linear(hidden, hidden)
        self.bare_norm = nn.LayerNorm(hidden, weight_attr=False, bias_attr=False)

    def forward(self, x):
        return x + self.bare_norm(self.dense(self.norm(x)))


class SequentialBlock(nn.Sequential):
    """Its keys start with numbers, as those of a chunk do."""

    def __init__(self, hidden):
        super().__init__(nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, hidden))


class CopiedBlock(nn.Layer):
    """One tensor name begins with another."""

    def __init__(self, hidden):
        super().__init__()
        self.first = nn.Linear(hidden, hidden)
        self.second = copy.deepcopy(self.first)

    def forward(self, x):
        return x + self.second(F.tanh(self.first(x)))


class AuthorNamedBlock(nn.Layer):
    def __init__(self, hidden, number):
        super().__init__()
        attributes = paddle.ParamAttr(name=f"mixer_weight_{number}")
        self.mix = nn.Linear(hidden, hidden, weight_attr=attributes)

    def forward(self, x):
        return x + F.tanh(self.mix(x))


class ConvBlock(nn.Layer):
    """Has running statistics, which count for the sharding owners and have no slots."""

    def __init__(self, hidden):
        super().__init__()
        self.conv = nn.Conv1D(hidden, hidden, 1, data_format="NLC")
        self.stats = nn.BatchNorm1D(hidden, data_format="NLC", use_global_stats=True)

    def forward(self, x):
        return x + self.stats(self.conv(x))


class OtherBlock(nn.Layer):
    """A block by its class, though it has none of an MLPBlock's keys."""

    def __init__(self, hidden):
        super().__init__()
        self.dense = nn.Linear(hidden, hidden)

    def forward(self, x):
        return x + F.tanh(self.dense(x))


class SpareBlock(MLPBlock):
    """Has a trainable parameter that it never uses."""

    def __init__(self, hidden):
        super().__init__(hidden)
        self.spare = nn.Linear(hidden, 3)


def of(block):
    def model(layers, hidden):
        blocks = (LayerDesc(block, hidden) for _ in range(layers))
        return [LayerDesc(Tokens, hidden), *blocks, LayerDesc(Head, hidden)]

    return model


def author_named(layers, hidden):
    blocks = (LayerDesc(AuthorNamedBlock, hidden, n) for n in range(layers))
    return [LayerDesc(Tokens, hidden), *blocks, LayerDesc(Head, hidden)]


def two_kinds(layers, hidden):
    blocks = (LayerDesc(OtherBlock if n < 2 else MLPBlock, hidden) for n in range(layers))
    return [LayerDesc(Tokens, hidden), *blocks, LayerDesc(Head, hidden)]


def ready_made_head(layers, hidden):
    blocks = (LayerDesc(MLPBlock, hidden) for _ in range(layers))
    return [LayerDesc(Tokens, hidden), *blocks, Head(hidden)]


def trailing_functions(layers, hidden):
    return [*of(MLPBlock)(layers, hidden), F.tanh, lambda x: 4 * x]


def tied_in_the_middle(layers, hidden):
    def remix(tokens, x):
        table = tokens.embedding_weight
        return x + paddle.matmul(F.softmax(paddle.matmul(x, table, transpose_y=True)), table)

    shared = dict(shared_weight_attr="embedding_weight", hidden=hidden)
    blocks = [LayerDesc(MLPBlock, hidden) for _ in range(layers)]
    return [
        SharedLayerDesc("embed", zoo.Embeddings, **shared),
        *blocks[:-1],
        SharedLayerDesc("embed", zoo.Embeddings, forward_func=remix, **shared),
        blocks[-1],
        LayerDesc(nn.Linear, hidden, VOCAB),
    ]


zoo.MODELS.update(
    hidden_number=of(HiddenNumberBlock),
    sequential=of(SequentialBlock),
    copied=of(CopiedBlock),
    conv=of(ConvBlock),
    spare=of(SpareBlock),
    author_named=author_named,
    two_kinds=two_kinds,
    ready_made_head=ready_made_head,
    trailing_functions=trailing_functions,
    tied_in_the_middle=tied_in_the_middle,
)

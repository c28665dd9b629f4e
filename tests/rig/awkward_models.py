"""Pipeline models that break, or nearly break, the guesses that a conversion has to make."""

import copy

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, SharedLayerDesc

from tests.rig import zoo
from tests.rig.zoo import VOCAB, Head, MLPBlock, Tokens


class HiddenNumberBlock(nn.Layer):
    """This block ends in a sublayer that takes a name number and has no tensors."""

    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.dense = nn.Linear(hidden, hidden)
        self.bare_norm = nn.LayerNorm(hidden, weight_attr=False, bias_attr=False)

    def forward(self, x):
        return x + self.bare_norm(self.dense(self.norm(x)))


class SequentialBlock(nn.Sequential):
    """This block's keys start with numbers, as those of a virtual pipeline chunk do."""

    def __init__(self, hidden):
        super().__init__(nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, hidden))


class CopiedBlock(nn.Layer):
    """One tensor name in this block begins with another."""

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
    """This block's running statistics count for the sharding owners, and have no slots."""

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
    """This block has a trainable parameter that it never uses."""

    def __init__(self, hidden):
        super().__init__(hidden)
        self.spare = nn.Linear(hidden, 3)


def make_model_from(block):
    """Returns a model for the zoo that has blocks of this class between a table and a head."""

    def model(layers, hidden):
        blocks = (LayerDesc(block, hidden) for _ in range(layers))
        return [LayerDesc(Tokens, hidden), *blocks, LayerDesc(Head, hidden)]

    return model


def author_named(layers, hidden):
    blocks = (LayerDesc(AuthorNamedBlock, hidden, n) for n in range(layers))
    return [LayerDesc(Tokens, hidden), *blocks, LayerDesc(Head, hidden)]


def two_kinds(layers, hidden):
    kinds = [OtherBlock] * 2 + [MLPBlock] * (layers - 2)
    blocks = (LayerDesc(kind, hidden) for kind in kinds[:layers])
    return [LayerDesc(Tokens, hidden), *blocks, LayerDesc(Head, hidden)]


def ready_made_head(layers, hidden):
    blocks = (LayerDesc(MLPBlock, hidden) for _ in range(layers))
    return [LayerDesc(Tokens, hidden), *blocks, Head(hidden)]


def trailing_functions(layers, hidden):
    return [*make_model_from(MLPBlock)(layers, hidden), F.tanh, lambda x: 4 * x]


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
    hidden_number=make_model_from(HiddenNumberBlock),
    sequential=make_model_from(SequentialBlock),
    copied=make_model_from(CopiedBlock),
    conv=make_model_from(ConvBlock),
    spare=make_model_from(SpareBlock),
    author_named=author_named,
    two_kinds=two_kinds,
    ready_made_head=ready_made_head,
    trailing_functions=trailing_functions,
    tied_in_the_middle=tied_in_the_middle,
)

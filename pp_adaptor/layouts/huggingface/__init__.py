"""A Hugging Face folder. The family says how its keys, axes and config differ from Paddle's."""

from ..layout import Layout
from .reader import read, recognises
from .writer import advise, write

OTHER_WEIGHTS = (
    r"(pytorch_model|consolidated|tf_model|flax_model|rust_model).*|.*\.(onnx|gguf|tflite)"
    r"|model(-\d+-of-\d+)?\.safetensors"
    r"|(\.git|\.cache|onnx|original|coreml|openvino)/.*"
)

LAYOUT = Layout(
    name="huggingface",
    recognises=recognises,
    read=read,
    write=write,
    advise=advise,
    tensor_files=r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?",
    own_files=OTHER_WEIGHTS,
    keys="model",
    holds_optimizer=lambda _: False,
)

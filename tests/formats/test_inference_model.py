"""What paddle.jit.save writes is named for what it is, and not called damaged."""

import paddle
import pytest

from pp_adaptor import InputError, adapt, peek, verify
from tests.support import SAMPLES


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inference")
    with paddle.utils.unique_name.guard():
        inputs = [paddle.static.InputSpec([None, 4])]
        paddle.jit.save(paddle.nn.Linear(4, 3), str(folder / "model"), input_spec=inputs)
    (folder / "older.pdmodel").write_bytes(b"\x0a\xf0\x23\x08\x00")  # as Paddle 2 starts one
    return folder


@pytest.mark.parametrize("command", [peek, adapt, verify])
@pytest.mark.parametrize("name", ["", "model", "model.pdiparams", "model.json", "older.pdmodel"])
def test_every_command_names_it(folder, command, name):
    with pytest.raises(InputError, match="an inference model"):
        command(folder / name)


def test_verify_names_it_as_a_target(folder):
    with pytest.raises(InputError, match="an inference model"):
        verify(SAMPLES / "gpt_pp4", folder / "model.pdiparams")


def test_the_remedy_works(folder, tmp_path):
    path = tmp_path / "model.pdparams"
    paddle.save(paddle.jit.load(str(folder / "model")).state_dict(), str(path))
    assert sorted(tensor.shape for tensor in peek(path, tensors=True).tensors) == [[3], [4, 3]]

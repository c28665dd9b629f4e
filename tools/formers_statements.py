"""Finds the mapping statements of the installed PaddleFormers' models, on a machine without GPUs.

A model's `_gen_aoa_config` returns *statements*, such as `a.weight^T -> b.weight`, by which
Paddle's loader makes the model's tensors of those of a Hugging Face folder. The modules that hold
them import PaddleFleet, so placeholders stand in for that.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_GPU_PACKAGES = ("paddlefleet", "paddlefleet_ops")
_GPU_MODULES = ("paddleformers.transformers.gpt_provider", "paddleformers.triton_kernels")
_MODEL_CLASS = re.compile(r"\w+For(CausalLM|ConditionalGeneration)(Deprecated)?")
_TABLE_IN_PADDLEFLEET = ".embedding.embed_tokens."


class _Placeholder(ModuleType):
    """Each name of this module is an empty class, apart from the functions that are called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "is_layer_window_attention":
            return _refuse_windows
        if name.startswith("is_"):
            return lambda *_: False
        return type(name, (), {"transform_rules": {}})


def _refuse_windows(sliding_window: object, *_: object) -> bool:
    if sliding_window:
        raise SystemExit("only PaddleFleet knows which of this model's layers have a window")
    return False


class _PlaceholderFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in _GPU_MODULES or name.partition(".")[0] in _GPU_PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Placeholder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A placeholder has no code."""


def stand_in_for_paddlefleet() -> None:
    # PaddleFormers looks for PaddleFleet as it starts, and must not find the placeholder then.
    importlib.import_module("paddleformers.transformers.model_utils")
    sys.meta_path.insert(0, _PlaceholderFinder())


def list_models_with_statements() -> list[str]:
    """Returns the names of the models' folders, which are their model types. Nothing is run."""
    package = Path(importlib.util.find_spec("paddleformers").origin).parent
    models = package / "transformers"
    names = set()
    for path in models.glob("*/**/*.py"):
        if "def _gen_aoa_config" in path.read_text():
            names.add(path.relative_to(models).parts[0])
    return sorted(names)


def make_config(model_type: str, settings: dict[str, Any]) -> Any:
    from paddleformers.transformers.auto.configuration import CONFIG_MAPPING

    return CONFIG_MAPPING[model_type](**settings)


def list_model_classes(model_type: str) -> list[Any]:
    """Returns the classes of a whole model. The older build's, if there is one, comes first."""
    folder = f"paddleformers.transformers.{model_type}"
    members = dict(vars(importlib.import_module(f"{folder}.modeling")))
    if importlib.util.find_spec(f"{folder}.modeling_fleet"):
        members |= vars(importlib.import_module(f"{folder}.modeling_fleet"))
    classes = [
        member
        for name, member in members.items()
        if _MODEL_CLASS.fullmatch(name) and hasattr(member, "_gen_aoa_config")
    ]
    return sorted(classes, key=lambda cls: not cls.__name__.endswith("Deprecated"))


def collect_statements(model_type: str, settings: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the statements for a model of these settings, by the library that builds it."""
    statements_by_library = {}
    for model_class in list_model_classes(model_type):
        config = make_config(model_type, settings)
        statements = _generate_statements(model_class, config)
        is_fleet = any(_TABLE_IN_PADDLEFLEET in statement for statement in statements)
        statements_by_library.setdefault("paddlefleet" if is_fleet else "paddleformers", statements)
    return statements_by_library


def _generate_statements(model_class: Any, config: Any) -> list[str]:
    """Turns off each setting that only PaddleFleet's config has, as it is there by default."""
    while True:
        try:
            return model_class._gen_aoa_config(config)["aoa_statements"]
        except AttributeError as error:
            if error.obj is not config or hasattr(config, error.name):
                raise
            setattr(config, error.name, config.head_dim if error.name == "v_head_dim" else None)

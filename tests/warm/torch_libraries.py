"""Imports transformers and PEFT for a warm interpreter, with the settings of the runner."""

import importlib
import os

os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", HF_DEACTIVATE_ASYNC_LOAD="1")
importlib.import_module("transformers.modeling_utils")
importlib.import_module("peft")

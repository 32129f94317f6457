"""Imports a framework's dispatcher from its release, unchanged, with stand-ins for the rest of the framework."""

import importlib
import importlib.abc
import importlib.util
import os
import sys
import types
import zipfile
from pathlib import Path
from unittest import mock

FRAMEWORKS = ("sglang", "vllm", "megatron", "torchtitan", "torch_remat")
REAL = (
    "sglang.kernels.ops.moe.ep_moe_kernels",
    "sglang.srt.layers.moe.moe_runner.deep_gemm",
    "sglang.srt.layers.moe.token_dispatcher.base",
    "sglang.srt.layers.moe.token_dispatcher.deepep",
    "sglang.srt.layers.moe.token_dispatcher.deepep_v2",
    "vllm.distributed.device_communicators.all2all",
    "vllm.distributed.device_communicators.base_device_communicator",
    "vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ht",
    "vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ll",
    "vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_v2",
    "megatron.core.transformer.moe.fused_a2a",
    "torchtitan.distributed.deepep.deepep",
)


def file_of(module):
    return module.replace(".", "/") + ".py"


class StandIn(types.ModuleType):
    """Has what the test gives it, and a mock for any other name."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, mock.MagicMock(name=name))
        return getattr(self, name)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, given):
        self.given = given

    def find_spec(self, name, path, target=None):
        if name in REAL:
            return importlib.util.spec_from_file_location(name, Path(os.environ["FERRY_CLIENTS"], file_of(name)))
        if name.partition(".")[0] in FRAMEWORKS:
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        # The same name means the same thing in every module, so a release may move it.
        vars(module).update(self.given)


def load(module, **given):
    """Call it in a rank's own process."""
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder(given))
    return importlib.import_module(module)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for wheel in map(zipfile.ZipFile, folder.glob("*.whl")):
        wheel.extractall(folder, {file_of(module) for module in REAL} & set(wheel.namelist()))

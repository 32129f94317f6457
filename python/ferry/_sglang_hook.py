"""Puts `ferry.sglang` in place of SGLang's own permute functions, whichever of the two is imported first."""

import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import logging
import sys
from collections.abc import Sequence
from types import ModuleType

from ferry import sglang

_KERNELS = "sglang.kernels.ops.moe.ep_moe_kernels"


def _replace_in(kernels: ModuleType) -> None:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sglang.") and module]
    for name in sglang.REPLACES:
        theirs, ours = vars(kernels).get(name), getattr(sglang, name)
        if theirs is None or theirs is ours:
            continue
        wanted = list(inspect.signature(theirs).parameters)
        if wanted != list(inspect.signature(ours).parameters)[: len(wanted)]:
            logging.getLogger("ferry").warning("ferry: SGLang keeps its %s, whose arguments are %s", name, wanted)
            continue
        for module in modules:  # some have imported it by name already
            if vars(module).get(name) is theirs:
                setattr(module, name, ours)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Has the other finders load the kernels' module, and then replaces its functions."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _KERNELS or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_replace(module: ModuleType) -> None:
                execute(module)
                _replace_in(module)

            spec.loader.exec_module = execute_and_replace  # type: ignore[method-assign]
        return spec


def install() -> None:
    if getattr(getattr(sys.modules.get(_KERNELS), "__spec__", None), "_initializing", False):
        logging.getLogger("ferry").warning("ferry: SGLang keeps its permutes; import deep_ep before %s", _KERNELS)
    elif _KERNELS in sys.modules:
        _replace_in(sys.modules[_KERNELS])
    else:
        sys.meta_path.insert(0, _AfterImport())

"""Ferry's settings in the environment, but for those of the network, which the library reads by itself."""

import math
import os

import torch

from ferry._errors import InvalidArgument

DEFAULT_TIMEOUT = 100.0
LEAST_TIMEOUT, MOST_TIMEOUT = 0.001, 1e7


def _number(name: str, default: float, least: float, most: float) -> float:
    text = os.environ.get(name)
    if not text:
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise InvalidArgument(f"ferry: {name} is {text!r}; expected a number from {least:g} to {most:g}")
    return value


def timeout() -> float:
    return _number("FERRY_TIMEOUT", DEFAULT_TIMEOUT, LEAST_TIMEOUT, MOST_TIMEOUT)


def pool_bytes() -> int:
    return int(_number("FERRY_POOL_MIB", 4096, 0, 1e9)) << 20


def _switch(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").lower()
    if text not in ("", "0", "1", "false", "true"):
        raise InvalidArgument(f"ferry: {name} is {text!r}; expected 0 or 1")
    return text in ("1", "true") if text else default


def sglang_permute() -> bool:
    return _switch("FERRY_SGLANG_PERMUTE", False)


def exit_on_failure() -> bool:
    return _switch("FERRY_EXIT_ON_FAILURE", True)


def dump_directory() -> str:
    text = os.environ.get("FERRY_DUMP_DIR", "")
    return text and os.path.abspath(text)


def on_gpu() -> bool:
    kind = os.environ.get("FERRY_DEVICE")
    if kind and kind not in ("cpu", "cuda"):
        raise InvalidArgument(f"ferry: FERRY_DEVICE is {kind!r}; expected 'cpu' or 'cuda'")
    return kind == "cuda" if kind else torch.cuda.is_available()


def device(wanted: torch.device | str | int | None = None) -> torch.device:
    """As a tensor would report it: a GPU with its index, and the CPU without."""
    chosen = torch.device(("cuda" if on_gpu() else "cpu") if wanted is None else wanted)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise InvalidArgument(f"ferry: the device is {chosen}; expected the CPU or a CUDA device")
    if not torch.cuda.is_available():
        raise InvalidArgument(f"ferry: the device is {chosen}, and torch sees no GPU; run `ferry doctor`")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)

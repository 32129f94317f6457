"""DeepEP's interface, on Ferry. docs/deep_ep.md in Ferry's sources lists every difference."""

import torch

from deep_ep._buffer import Buffer, Config
from deep_ep._elastic import ElasticBuffer, EPBuffer, get_logical_domain_size, get_physical_domain_size
from deep_ep._handle import EPHandle
from deep_ep.utils import EventHandle, EventOverlap
from ferry import _settings, _sglang_hook

__version__ = "2.5.0+ferry"

topk_idx_t = torch.int64

if _settings.sglang_permute():
    _sglang_hook.install()

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]

"""DeepEP's interface, on Ferry. docs/deep_ep.md in Ferry's sources lists every difference."""

import torch

from deep_ep._buffer import Buffer, Config
from deep_ep._elastic import ElasticBuffer, EPBuffer, get_logical_domain_size, get_physical_domain_size
from deep_ep._handle import EPHandle
from deep_ep.utils import EventHandle, EventOverlap

__version__ = "2.5.0+ferry"

topk_idx_t = torch.int64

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

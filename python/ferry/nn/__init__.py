"""An expert-parallel MoE layer, and what shards a transformers model with it."""

from ferry.nn._layer import MoE, expert_parameters
from ferry.nn._recording import Recording, record
from ferry.nn._transformers import shard

__all__ = ["MoE", "Recording", "expert_parameters", "record", "shard"]

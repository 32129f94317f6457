"""The names that clients take from DeepEP's extension."""

from deep_ep import Config, EventHandle

__all__ = ["Config", "EventHandle"]

"""A model's routing, saved for `ferry bench --recording`. docs/models.md has the format."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ferry._errors import InvalidArgument
from ferry.nn._layer import MoE, as_rows, layers_of


def _on_first_rank(layer: MoE, picks: Tensor) -> Tensor:
    """[R, T, K], with tokens of -1 after those of a rank that had fewer."""
    group = layer.group
    got = group.dispatch(picks, picks.new_zeros(len(picks), 1), num_experts=1, layout="compact")
    by_rank = got.rows.cpu().tensor_split(got.route.rank_ends.tolist()[:-1])
    return pad_sequence(list(by_rank), batch_first=True, padding_value=-1)


def _write(path: Path, picks: dict[str, Tensor], facts: dict[str, str]) -> None:
    if path.suffix == ".safetensors":
        from safetensors.torch import save_file  # noqa: PLC0415

        save_file(picks, path, facts)
    else:
        import numpy  # noqa: PLC0415

        numpy.save(path, torch.stack(list(picks.values())).numpy())


class Recording:
    """Each layer's picks, over all of its calls so far."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = layers_of(model)
        if not self._layers:
            raise InvalidArgument(f"ferry: this {type(model).__name__} has no ferry.nn.MoE; shard it first")
        self._calls: dict[MoE, list[Tensor]] = {layer: [] for layer in self._layers.values()}

    @property
    def picks(self) -> dict[str, Tensor]:
        """This rank's [T, K] int32 ids, by the name of each layer that has been called."""
        return {name: torch.cat(self._calls[layer]) for name, layer in self._layers.items() if self._calls[layer]}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Collective. Rank 0 writes all ranks' picks, as `.safetensors` or `.npy`."""
        path, mine = Path(path), self.picks
        if path.suffix not in (".safetensors", ".npy"):
            raise InvalidArgument(f"ferry: a recording is a .safetensors or an .npy file, and not {path.name}")
        if not mine:
            raise InvalidArgument("ferry: no layer was called while the recording ran")
        picks = {name or "picks": _on_first_rank(self._layers[name], ids) for name, ids in mine.items()}
        layers = [self._layers[name] for name in mine]
        if layers[0].group.rank != 0:
            return
        if path.suffix == ".npy" and len({ids.shape for ids in picks.values()}) > 1:
            raise InvalidArgument("ferry: the layers' picks differ in shape, which only .safetensors can hold")
        facts = {
            f"{name}.{fact}": str(value)
            for name, layer in zip(picks, layers, strict=True)
            for fact, value in (("experts", layer.num_experts), ("hidden", layer.up.shape[2]))
        }
        _write(path, picks, facts)

    def _note(self, layer: MoE, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if torch._C._current_graph_task_id() != -1:  # a checkpoint repeats the call
            return
        picks = positional[1] if len(positional) > 1 else keywords["picks"]
        self._calls[layer].append(as_rows(picks).to(torch.int32, copy=True))


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[Recording]:
    """Keeps the picks of every `MoE` in `model`, or of `model` itself, while the block runs."""
    recording = Recording(model)
    with contextlib.ExitStack() as hooks:
        for layer in layers_of(model).values():
            hooks.enter_context(layer.register_forward_pre_hook(recording._note, with_kwargs=True))
        yield recording

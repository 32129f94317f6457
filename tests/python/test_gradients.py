"""Gradients equal those of the same layer in one process: eager, checkpointed and compiled."""

from collections.abc import Callable

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ferry
from batch import Batch, same
from ranks import DEVICE, ranks

HIDDEN = 8


class Layer:
    """Expert e is `tanh(x * gains[e])`."""

    def __init__(self, batch):
        self.batch = batch
        self.gains = torch.randn(batch.experts, HIDDEN, generator=torch.Generator().manual_seed(5))

    def reference(self):
        """This rank's output, and its share of the gradients of everyone's loss."""
        batch = self.batch
        xs, weights = ([t.clone().requires_grad_() for t in every] for every in (batch.all_x, batch.all_weights))
        gains = self.gains.clone().requires_grad_()
        outs = [
            x + ((x[:, None] * gains[ids]).tanh() * (w * (ids >= 0))[..., None]).sum(1)
            for x, ids, w in zip(xs, batch.all_ids, weights, strict=True)
        ]
        sum(out.square().sum() for out in outs).backward()
        return outs[batch.rank], xs[batch.rank].grad, weights[batch.rank].grad, gains.grad[batch.local]

    def check(self, forward):
        batch = self.batch
        leaves = [t.to(DEVICE).clone().requires_grad_() for t in (batch.x, batch.weights, self.gains[batch.local])]
        out = forward(leaves[0], batch.ids, *leaves[1:])
        out.square().sum().backward()
        grads = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        for found, expected in zip([out, *grads], self.reference(), strict=True):
            torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-4)


def sharded(group, layout, by_token=False, **options):
    def forward(x, ids, weights, gains):
        got = group.dispatch(x, ids, None if by_token else weights, num_experts=12, layout=layout, **options)
        if layout == "compact":
            rows = ((got.rows[:, None] * gains[got.experts]).tanh() * got.weights[..., None]).sum(1)
            return group.combine(rows, got.route, bias=x)
        rows = (got.rows * (gains[:, None] if layout == "slabs" else gains[got.experts])).tanh()
        return group.combine(rows, got.route, got.weights, token_weights=weights if by_token else None, bias=x)

    return forward


@ranks(3)
def test_every_layout(rank):
    layer = Layer(Batch([7, 0, 12], hidden=HIDDEN, dtype=torch.float32))
    with ferry.Group() as group:
        for options in ({}, {"max_tokens": 12, "alignment": 4}):
            layer.check(sharded(group, "compact", **options))
            for layout in ("expanded", "slabs"):
                layer.check(sharded(group, layout, **options))
                layer.check(sharded(group, layout, by_token=True, **options))


@pytest.mark.parametrize("integer", [numpy.int64, torch.tensor])
@ranks(2)
def test_integers_of_other_types(rank: int, integer: Callable[[int], object]) -> None:
    batch = Batch([7, 12], hidden=HIDDEN, dtype=torch.float32)
    with ferry.Group() as group:
        for name, value in (("alignment", 4), ("max_tokens", 12), ("max_rows", 64), ("sms", 1)):
            options = {name: integer(value)}
            Layer(batch).check(sharded(group, "expanded", **options))
            got = group.dispatch(batch.x, batch.ids, num_experts=12, **options)
            same(group.combine(got.rows, got.route), batch.once_a_pick())


@ranks(2)
def test_only_the_experts_train(rank):
    torch.use_deterministic_algorithms(True)  # fills new memory with NaN
    batch = Batch([7, 12], hidden=HIDDEN, dtype=torch.float32)
    expected = sum(batch.all_x[s][t] * batch.all_weights[s][t, k] for picks in batch.picks_here() for s, t, k in picks)
    with ferry.Group() as group:
        for options in ({"alignment": 8}, {"max_tokens": 12}, {"layout": "slabs"}):
            gain = torch.ones(HIDDEN, device=DEVICE, requires_grad=True)
            got = group.dispatch(batch.x, batch.ids, batch.weights, num_experts=12, **options)
            group.combine(got.rows * gain, got.route, got.weights).sum().backward()
            assert gain.grad.tolist() == expected.tolist()


@ranks(4)
def test_empty_ranks(rank):
    """A rank that receives nothing skips its experts, so its rows are not even part of its graph."""
    with ferry.Group() as group:

        def forward(x, ids, weights, gains):
            got = group.dispatch(x, ids, weights, num_experts=12)
            assert got.rows.shape == (36 if rank == 0 and sum(tokens) else 0, HIDDEN)
            if len(got.rows) == 0:
                return x + group.combine(x.new_empty(0, HIDDEN), got.route, x.new_empty(0).detach())
            return x + group.combine((got.rows * gains[got.experts]).tanh(), got.route, got.weights)

        for tokens in ([0, 4, 4, 4], [0, 0, 0, 0]):
            Layer(Batch(tokens, hidden=HIDDEN, dtype=torch.float32, ids=[2, 0, 1])).check(forward)


@pytest.mark.parametrize("reentrant", [False, True])
@ranks(2)
def test_activation_checkpointing(rank, reentrant):
    with ferry.Group() as group:
        forward = sharded(group, "expanded")
        layer = Layer(Batch([7, 12], hidden=HIDDEN, dtype=torch.float32))
        layer.check(lambda *inputs: checkpoint(forward, *inputs, use_reentrant=reentrant))


@pytest.mark.parametrize(
    ("backend", "layout", "max_tokens"),
    [
        ("aot_eager", "compact", 0),
        ("aot_eager", "slabs", 12),
        ("aot_eager", "expanded", 12),
        ("inductor", "expanded", 0),
    ],
)
@ranks(2)
def test_compiled_as_one_graph(rank, backend, layout, max_tokens):
    with ferry.Group() as group:
        forward = torch.compile(sharded(group, layout, max_tokens=max_tokens), fullgraph=True, backend=backend)
        for tokens in ([7, 12], [9, 3])[: 1 if backend == "inductor" else 2]:
            Layer(Batch(tokens, hidden=HIDDEN, dtype=torch.float32)).check(forward)


@pytest.mark.parametrize("max_tokens", [0, 12])
@ranks(2)
def test_compiled_with_checkpointing(rank, max_tokens):
    with ferry.Group() as group:
        forward = sharded(group, "expanded", max_tokens=max_tokens)
        compiled = torch.compile(
            lambda *inputs: checkpoint(forward, *inputs, use_reentrant=False), fullgraph=True, backend="aot_eager"
        )
        Layer(Batch([7, 12], hidden=HIDDEN, dtype=torch.float32)).check(compiled)


@ranks(2)
def test_redispatch_and_second_derivatives(rank):
    batch = Batch([7, 12], hidden=HIDDEN, dtype=torch.float32)
    with ferry.Group() as group:
        route = group.dispatch(batch.x, batch.ids, num_experts=12).route
        x = batch.x.clone().requires_grad_()
        picks = (batch.ids >= 0).sum(1, keepdim=True)
        (first,) = torch.autograd.grad(
            group.combine(group.redispatch(x, route) ** 3, route).sum(), x, create_graph=True
        )
        (second,) = torch.autograd.grad(first.sum(), x)
        assert torch.equal(first, 3 * picks * x**2)
        assert torch.equal(second, 6 * picks * x)


@ranks(2)
def test_fake_kernels_agree_with_the_real_ones(rank):
    batch = Batch([5, 6], experts=7, hidden=640)
    with ferry.Group() as group:
        for layout, max_tokens, max_rows, scaling in (
            ("compact", 6, 0, ("fp8", None, "column_major")),
            ("compact", 0, 0, (None, None, "row_major")),
            ("compact", 6, 0, ("nvfp4", None, "tiled")),
            ("expanded", 7, 0, ("fp8_ue8m0", None, "column_major")),
            ("expanded", 6, 64, ("fp8", "token", "row_major")),
            ("slabs", 7, 0, ("fp8", 32, "column_major")),
            ("slabs", 7, 15, ("fp8_ue8m0", 32, "column_major")),
            ("slabs", 7, 0, ("fp8_ue8m0", 32, "tiled")),
            ("slabs", 0, 16, (None, None, "row_major")),
        ):
            shape = group._shape_of(batch.ids, 7, layout, 4, max_tokens, None, 0)
            arguments = (batch.x, batch.ids, batch.weights, None, None, group._number, list(shape), max_rows)
            numbers = list(ferry._scales.Scaling.of(group._engine, *scaling))
            torch.library.opcheck(ferry._ops.dispatch, (*arguments, numbers, False), test_utils="test_faketensor")

            got = group.dispatch(batch.x, batch.ids, batch.weights, num_experts=7, layout=layout, max_tokens=max_tokens)
            route = (got.route._table, got.route._origins, group._number, list(got.route._shape), got.route._sizes)
            for op, arguments in (
                (ferry._ops.redispatch, (batch.x, batch.weights, *route, False, 0)),
                (ferry._ops.combine, (got.rows, None, None, got.weights, None, None, *route, False, 0)),
            ):
                torch.library.opcheck(op, arguments, test_utils="test_faketensor")

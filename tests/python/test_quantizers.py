"""Quantized bytes and scales, against torch."""

import itertools

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from batch import E2M1, Batch, as_nvfp4, quantized, same
from ranks import DEVICE, graphed, ranks

KINDS = [
    *itertools.product(("fp8", "fp8_power_of_two", "fp8_ue8m0"), (None, 32, "token")),
    ("nvfp4", None),
]
GLOBAL_SCALE = 37.5


def reference(x, quantize, group):
    if quantize == "nvfp4":
        return as_nvfp4(x, GLOBAL_SCALE)
    return quantized(x, quantize != "fp8", group or 128, quantize == "fp8_ue8m0")


def noisy(tokens, hidden, dtype=torch.bfloat16, **routing):
    """Values over many octaves, with a row's largest anywhere in it."""
    batch = Batch(tokens, hidden=hidden, dtype=dtype, **routing)
    noise = torch.Generator().manual_seed(hidden)
    for x in batch.all_x:
        x.copy_(torch.randn(x.shape, generator=noise) * 2.0 ** torch.randint(-12, 3, x.shape, generator=noise))
    batch.x = batch.all_x[batch.rank].to(DEVICE)
    return batch


def by_row(scales, order, rows):
    if order != "tiled":
        return scales
    # [..., tile, column, row % 32, row // 32]
    return scales.transpose(-1, -3).flatten(-4, -2)[..., :rows, :]


def check(group, batch, quantize, scale_group, layout="expanded", order="row_major", **options):
    rows, scales = zip(*(reference(x, quantize, scale_group) for x in batch.all_x), strict=True)
    global_scale = torch.tensor([GLOBAL_SCALE], device=DEVICE) if quantize == "nvfp4" else None
    got = group.dispatch(
        batch.x,
        batch.ids,
        num_experts=batch.experts,
        layout=layout,
        quantize=quantize,
        scale_group=scale_group,
        global_scale=global_scale,
        scale_order=order,
        **options,
    )
    if order == "column_major":
        assert got.scales.stride(-2) == 1
        assert all(stride % 4 == 0 for stride in (*got.scales.stride()[:-2], got.scales.stride(-1)))
    for found, every in ((got.rows, rows), (by_row(got.scales, order, got.rows.shape[-2]), scales)):
        if layout == "compact":
            same(found, batch.rows_of(batch.tokens_here(), every))
        elif layout == "slabs":
            batch.check_slabs(found, got.route.expert_counts, every)
        else:
            batch.check_grouped(found, got.route.expert_ends, None, every)
    return got


@ranks(2)
def test_any_hidden_size(rank):
    """The widest rows travel in several pieces."""
    with ferry.Group() as group:
        for hidden, dtype in (
            (2880, torch.bfloat16),
            (3584, torch.float16),
            (16, torch.bfloat16),
            (31, torch.float32),
            (7169, torch.bfloat16),
            (9216, torch.float32),
        ):
            batch = noisy([7, 7], hidden, dtype, experts=32, picks=4)
            for kind in KINDS:
                check(group, batch, *kind)


@ranks(2)
def test_every_layout_and_order_of_scales(rank):
    batch = noisy([151, 90], 640, experts=4, picks=3)
    with ferry.Group() as group:
        for layout, order in itertools.product(
            ("compact", "expanded", "slabs"), ("row_major", "column_major", "tiled")
        ):
            for kind in (("fp8", "token"), ("fp8_ue8m0", 32), ("nvfp4", None)):
                check(group, batch, *kind, layout, order, max_tokens=151 if layout == "slabs" else 0)


@ranks(2)
def test_rows_that_break_quantizers(rank):
    batch = noisy([8, 8], 512, experts=4, picks=2, ids=[0, 3])
    for x, ids in zip(batch.all_x, batch.all_ids, strict=True):
        x[0], x[1], x[2, ::7], x[3, ::9], x[4], ids[4], x[5, 3] = 0, 1e-30, 3e38, torch.inf, torch.nan, -1, torch.nan
    batch.x, batch.ids = batch.all_x[rank].to(DEVICE), batch.all_ids[rank].to(DEVICE)
    with ferry.Group() as group:
        for quantize, scale_group in KINDS:
            got = check(group, batch, quantize, scale_group)
            if quantize == "nvfp4":
                assert got.scales.view(torch.float8_e4m3fn).float().isfinite().all()
            elif quantize == "fp8_ue8m0":
                assert (got.scales.view(torch.uint8) < 255).all()
            else:
                assert (got.scales.isfinite() & (got.scales > 0)).all()
        out = group.combine(group.redispatch(batch.x, got.route), got.route)
        same(out[4], torch.zeros(512).bfloat16())
        same(out[6:], 2 * batch.x[6:])


@ranks(1)
def test_nvfp4_rounds_ties_to_even_and_comes_back_close(rank):
    x = torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.26, -0.74, -1.3, -1.7, -2.6, -3.4, -5.1, 0]])
    with ferry.Group() as group:
        got = group.dispatch(8 * x.to(DEVICE), x.new_zeros(1, 1).long().to(DEVICE), num_experts=1, quantize="nvfp4")
    codes = torch.stack([got.rows & 15, got.rows >> 4], -1).flatten().long().cpu()
    assert torch.cat([E2M1, -E2M1])[codes].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -0.5, -0.5, -1.5, -1.5, -3, -3, -6, 0]
    assert got.scales.view(torch.float8_e4m3fn).float().tolist() == [[8, 0, 0, 0]]


@ranks(1)
def test_nvfp4_where_the_cpu_flushes_subnormals(rank):
    batch = noisy([5], 256, experts=2, picks=1)
    batch.all_x[0] /= 4096
    batch.x = batch.all_x[0].to(DEVICE)
    torch.set_flush_denormal(True)
    with ferry.Group(sms=1) as group:
        check(group, batch, "nvfp4", None)


@pytest.mark.parametrize("hook", [False, True])
@ranks(2)
def test_use_nvfp4_under_deep_ep(rank, hook):
    batch = noisy([70, 9], 256, experts=4, picks=3)
    buffer = deep_ep.Buffer(dist.group.WORLD, 0, 8 << 20, low_latency_mode=True)
    scale = torch.full((2,) if hook else (), GLOBAL_SCALE, device=DEVICE)

    def step():
        got, counts, _, _, receive = buffer.low_latency_dispatch(
            batch.x, batch.ids, 80, 4, use_fp8=False, use_nvfp4=True, x_global_scale=scale, return_recv_hook=hook
        )
        if hook:
            receive()
        return *got, counts

    rows, scales, counts = graphed(step)()
    assert (rows.shape, rows.stride(), rows.dtype) == ((160, 128, 2), (128, 1, 160 * 128), torch.uint8)
    assert (scales.shape, scales.stride()) == ((32, 4, 2, 4, 4, 2), (16, 4, 2048, 1, 512, 4096))
    every_rows, every_scales = zip(*(as_nvfp4(x, GLOBAL_SCALE) for x in batch.all_x), strict=True)
    batch.check_slabs(rows.permute(2, 0, 1), counts, every_rows)
    by_rows = scales.view(torch.uint8).permute(5, 2, 1, 0, 4, 3).reshape(2, 256, 16).view(torch.int32)
    assert scales.dtype == torch.float8_e4m3fn
    batch.check_slabs(by_rows, counts, every_scales)

"""`ferry.sglang`, in the call shapes that SGLang uses."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import ferry
from batch import Batch, aligned, same
from ferry import sglang
from ranks import DEVICE, cpu_only, graphed, ranks, synchronize

FP8 = torch.float8_e4m3fn
UNTOUCHED = 0x5A


def filled(*shape, dtype=torch.int32):
    count = torch.Size(shape).numel() * dtype.itemsize
    return torch.full((count,), UNTOUCHED, dtype=torch.uint8, device=DEVICE).view(dtype).view(shape)


def untouched(tensor):
    same(tensor, filled(*tensor.shape, dtype=tensor.dtype))


def noise(*shape, dtype):
    """Any bits."""
    count = torch.Size(shape).numel() * dtype.itemsize
    return torch.randint(256, (count,), dtype=torch.uint8).to(DEVICE).view(dtype).view(shape)


def rows_at(tensor, index):
    return tensor.view(torch.uint8)[index].view(FP8) if tensor.dtype == FP8 else tensor[index]


class Case:
    """Ids of this rank's experts, of those below and above them, and -1. A token may pick an expert twice."""

    def __init__(self, tokens, padding=0.3, start=0, fp8=False, hidden=256, experts=6, picks=4, ids=torch.int64):
        self.start, self.experts = start, experts
        chosen = torch.randint(max(start - 2, 0), start + experts + 2, (tokens, picks))
        self.ids = chosen.masked_fill(torch.rand(tokens, picks) < padding, -1).to(DEVICE, ids)
        self.x = noise(tokens, hidden, dtype=FP8 if fp8 else torch.bfloat16)
        self.scales = noise(3, tokens, dtype=torch.int32).T if fp8 else None
        self.local = self.ids.long() - start
        self.valid = (self.ids >= 0) & (self.local >= 0) & (self.local < experts)
        self.counts = self.local[self.valid].bincount(minlength=experts).int()
        self.padded = aligned(self.counts, 128)

    def outputs(self, rows):
        return SimpleNamespace(
            ends=filled(self.experts),
            rows=filled(rows, self.x.shape[1], dtype=self.x.dtype),
            scales=None if self.scales is None else filled(rows, 3),
            labels=filled(rows),
            index=filled(*self.ids.shape, dtype=self.ids.dtype),
        )

    def scatter(self, out, from_psum, sizes=None):
        sizes = self.padded if sizes is None else sizes
        dummy = torch.empty(1, device=DEVICE)
        inputs = (self.x, dummy if self.scales is None else self.scales, self.ids)
        if from_psum:
            call, counts = sglang.ep_scatter_from_psum, (sizes.cumsum(0).int(),)
        else:
            call, counts = sglang.ep_scatter, (sizes, self.counts)
        call(*inputs, *counts, *vars(out).values(), scale_ue8m0=True, quant_block_size=128, expert_start=self.start)

    def check(self, out, from_psum):
        starts = self.padded.cumsum(0) - self.padded
        index, labels = torch.full_like(out.index, -1), torch.full_like(out.labels, -1)
        for expert, (start, count, size) in enumerate(zip(starts, self.counts, self.padded, strict=True)):
            index[self.valid & (self.local == expert)] = torch.arange(start, start + count).to(index)
            labels[start : start + (size if from_psum else count)] = expert
        same(out.index, index)
        same(out.labels, labels)
        same(out.ends, (starts + self.counts).int())
        tokens, rows = self.valid.nonzero()[:, 0], index[self.valid].long()
        unused = torch.ones_like(labels, dtype=torch.bool).index_fill(0, rows, False)
        for found, source in ((out.rows, self.x), (out.scales, self.scales)):
            if source is not None:
                same(rows_at(found, rows), rows_at(source, tokens))
                untouched(rows_at(found, unused))


def reported(text, call):
    with pytest.raises(ferry.InvalidArgument, match=text):
        call()
        synchronize()
        sglang.check()
    sglang.check()


@pytest.mark.parametrize("from_psum", [False, True])
@ranks(1)
def test_scatter(rank, from_psum):
    torch.manual_seed(0)
    for tokens, padding, start, fp8 in itertools.product(
        (0, 1, 8, 256, 4096), (0, 0.3, 0.9, 1), (0, 24), (False, True)
    ):
        case = Case(tokens, padding, start, fp8, ids=torch.int64 if fp8 == bool(start) else torch.int32)
        out = case.outputs(int(case.padded.sum()) + 256)
        case.scatter(out, from_psum)
        case.check(out, from_psum)
    sglang.check()


@ranks(1)
def test_scatter_of_any_shape(rank):
    torch.manual_seed(1)
    for shape in (
        {"hidden": 1, "fp8": True},
        {"hidden": 7169},
        {"hidden": 7168, "fp8": True, "experts": 32, "picks": 8},
        {"hidden": 20_000, "experts": 1, "picks": 1},
        {"hidden": 8, "experts": 1500, "picks": 64},
    ):
        case = Case(300, **shape)
        out = case.outputs(int(case.padded.sum()))
        if out.scales is not None:
            out.scales = out.scales.view(3, -1).T
        case.scatter(out, True)
        case.check(out, True)
    sglang.check()


@pytest.mark.parametrize("from_psum", [False, True])
@ranks(1)
def test_what_is_too_small_is_reported_and_never_written_past(rank, from_psum):
    torch.manual_seed(2)
    case = Case(300, fp8=True)
    sizes = case.counts.clone()
    sizes[2] -= 5
    out = case.outputs(int(sizes.sum()))
    text = f"expert 2 has {sizes[2] + 5} picks, and its group {sizes[2]} rows"
    reported(text, lambda: case.scatter(out, from_psum, sizes))
    placed = out.index >= 0
    assert (case.valid & ~placed).sum() == 5
    same(out.labels[out.index[placed]], case.local[placed].int())
    same(rows_at(out.rows, out.index[placed]), rows_at(case.x, placed.nonzero()[:, 0]))

    rows = int(case.counts.sum()) - 7
    whole = case.outputs(rows + 50)
    short = SimpleNamespace(
        **vars(whole) | {name: getattr(whole, name)[:rows] for name in ("rows", "scales", "labels")}
    )
    reported(
        f"ends at row {rows + 7}, and an array has only {rows}", lambda: case.scatter(short, from_psum, case.counts)
    )
    assert whole.index.max() == rows - 1
    for tensor in (whole.rows, whole.scales, whole.labels):
        untouched(tensor[rows:])

    for wild in ([5, -9, 5, 5, 5, 5], [2**30] * 6):
        reported("permute: ", lambda wild=wild: case.scatter(short, from_psum, sizes.new_tensor(wild)))
        untouched(whole.rows[rows:])

    wrapping, used = sizes.new_tensor([2**30 - 2**17] * 4 + [2**19, 4]), sizes.new_tensor([0, 0, 0, 0, 0, 4])
    inputs = (case.x[:1], case.scales[:1], case.ids.new_tensor([[5, -1, -1, -1]]), wrapping, used)
    reported("or more", lambda: sglang.ep_scatter(*inputs, *list(vars(short).values())[:-1], short.index[:1]))


def weighted_sum(rows, index, weights, factor=1.0):
    """In pick order. Products of these types are exact in FP64, so this rounds as a fused multiply-add does."""
    total = torch.zeros(len(index), rows.shape[1], device=DEVICE)
    for k in range(index.shape[1]):
        term = rows[index[:, k]].double() * weights[:, k, None].double()
        total = torch.where(index[:, k, None] >= 0, (total + term).float(), total)
    return (total * factor).to(rows.dtype)


def gather_case(tokens, hidden, dtype, picks=5):
    rows = torch.randn(40, hidden).to(DEVICE, dtype)
    index, ids = torch.randint(-12, 40, (2, tokens, picks)).clamp_min(-1).to(DEVICE)
    index[:1] = -1
    return (
        rows,
        ids,
        torch.rand(tokens, picks).bfloat16().float().to(DEVICE),
        index,
        filled(tokens, hidden, dtype=dtype),
    )


@ranks(1)
def test_gather(rank):
    torch.manual_seed(3)
    sizes = ((0, 64), (1, 7168), (33, 1), (33, 2880), (9, 7169), (2000, 512))
    for (tokens, hidden), dtype in itertools.product(sizes, (torch.bfloat16, torch.float16, torch.float32)):
        rows, ids, weights, index, out = gather_case(tokens, hidden, dtype, 64 if hidden == 1 else 5)
        expected = weighted_sum(rows, index.masked_fill(ids < 0, -1), weights)
        sglang.ep_gather(rows, ids, weights, index.int(), out)
        same(out, expected)
    sglang.check()


@ranks(1)
def test_post_reorder(rank):
    torch.manual_seed(4)
    rows, ids, weights, index, out = gather_case(21, 136, torch.bfloat16)
    used = index.masked_fill(ids < 0, -1)
    sglang.post_reorder_deepgemm(rows.view(4, 10, 136), out, index.flatten(), ids, weights, 5, 21, 136, 2.3)
    same(out, weighted_sum(rows, used, weights, 2.3))

    half = filled(21, 136, dtype=torch.float16)
    sglang.post_reorder_deepgemm(rows, half, index, ids, weights.bfloat16(), 5, 21, 136, 1.0)
    same(half, weighted_sum(rows.float(), used, weights).half())

    delta = torch.randn(21, 5, 136).to(rows)
    sglang.post_reorder_deepgemm(rows, out, index, ids, weights, 5, 21, 136, 1.0, lora_delta=delta)
    exact = ((rows[used].float() + delta) * (weights * (used >= 0))[..., None]).sum(1)
    torch.testing.assert_close(out, exact.bfloat16())


@ranks(1)
def test_a_row_that_is_not_there_gives_nan(rank):
    torch.manual_seed(5)
    rows, ids, weights, index, out = gather_case(4, 64, torch.bfloat16)
    ids[2, 1], index[2, 1] = 0, 40
    reported("a pick's row is 40, and there are 40", lambda: sglang.ep_gather(rows, ids, weights, index, out))
    assert out.isnan().all(1).tolist() == out.isnan().any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(("quantize", "hidden"), [(None, 7169), ("fp8", 7168), ("fp8_ue8m0", 640)])
@ranks(3)
def test_the_layouts_are_permutes_of_each_other(rank, quantize, hidden):
    batch = Batch([40, 0, 23], experts=7, hidden=hidden)
    with ferry.Group() as group:
        compact, expanded, slabs = (
            group.dispatch(
                batch.x, batch.ids, batch.weights, num_experts=7, layout=layout, **options, quantize=quantize
            )
            for layout, options in (
                ("compact", {"alignment": 8}),
                ("expanded", {"alignment": 8, "zero_unused": True}),
                ("slabs", {"max_tokens": 40, "scale_order": "column_major"}),
            )
        )
    ends, counts, local = expanded.route.expert_ends, expanded.route.expert_counts, len(batch.local)

    rows = torch.zeros_like(expanded.rows)
    scales = quantize and torch.zeros_like(expanded.scales)
    scattered_ends, labels, index = filled(local), filled(len(rows)), torch.empty_like(compact.experts)
    inputs = (compact.rows, compact.scales, compact.experts)
    sglang.ep_scatter(*inputs, aligned(counts, 8), counts, scattered_ends, rows, scales, labels, index)
    same(rows, expanded.rows)
    same(labels, expanded.experts)
    same(scattered_ends, ends)
    sglang.ep_scatter_from_psum(*inputs, compact.route.expert_ends, scattered_ends, rows, scales, labels, index)
    same(rows, expanded.rows)
    same(sglang.fill_m_indices_from_psum(ends, local, len(rows) + 8, 8), torch.cat([labels, labels.new_full((8,), -1)]))

    in_slabs, slab_scales, slab_counts = sglang.expand_to_masked_slab(rows, scales, ends, local, 120, 8)
    same(slab_counts, slabs.route.expert_counts)
    used = torch.arange(120, device=DEVICE) < slab_counts[:, None]
    same(rows_at(in_slabs, used), rows_at(slabs.rows, used))
    real = expanded.experts >= 0
    same(rows_at(sglang.masked_slab_to_expand(in_slabs, ends, len(rows), 8), real), rows_at(rows, real))
    if quantize:
        same(scales, expanded.scales)
        same(slab_scales[used], slabs.scales[used])
        assert slab_scales.stride() == slabs.scales.stride() == (scales.shape[1] * 120, 1, 120)
    else:
        weighted = sglang.masked_slab_to_expand(in_slabs, ends, len(rows), 8, expanded.weights)
        same(weighted[real], (rows * expanded.weights[:, None]).bfloat16()[real])
    sglang.check()


@ranks(1)
def test_slabs_and_labels_that_are_too_small(rank):
    x, ends = noise(384, 64, dtype=torch.bfloat16), torch.tensor([3, 128, 133], device=DEVICE)
    reported("expert 2 has 5 rows, and a slab holds 4", lambda: sglang.expand_to_masked_slab(x, None, ends, 3, 4, 128))
    slabs = sglang.expand_to_masked_slab(x, None, ends, 3, 5, 128)[0]
    reported("ends at row 133, and an array has only 130", lambda: sglang.masked_slab_to_expand(slabs, ends, 130, 128))
    labels = filled(384)
    sglang.ep_expand_init_m_indices_from_psum(ends, labels)
    assert labels.tolist() == [0] * 128 + [2] * 128 + [-1] * 128
    reported("an array has only 128", lambda: sglang.ep_expand_init_m_indices_from_psum(ends, labels[:128]))


@ranks(1)
def test_a_graph_replays_with_other_picks(rank):
    """The capture is also the first use."""
    torch.manual_seed(6)
    case = Case(200)
    case.x.normal_()
    out, weights, back = case.outputs(2048), torch.rand(200, 4).bfloat16().float().to(DEVICE), torch.empty_like(case.x)

    def step():
        case.scatter(out, True)
        sglang.ep_gather(out.rows, case.ids, weights, out.index, back)

    replay = graphed(step)
    for padding in (0.1, 0.8):
        other = Case(200, padding)
        for name in ("ids", "local", "valid", "counts", "padded"):
            getattr(case, name).copy_(getattr(other, name))
        out.rows.copy_(filled(*out.rows.shape, dtype=out.rows.dtype))
        replay()
        case.check(out, True)
        same(back, weighted_sum(out.rows, out.index, weights))


@ranks(1)
def test_wrong_arguments(rank):
    case = Case(8, fp8=True)
    for name, wrong, text in (
        ("rows", filled(1024, 255, dtype=FP8), r"output_tensor of shape \[1024, 255\]; expected \[any, 256\]"),
        ("scales", None, "scales on only one side"),
        ("scales", filled(1024, 3, dtype=torch.float32), "output_tensor_scale of type float32; expected int32"),
        ("index", filled(8, 3), r"shape \[8, 3\]; expected \[8, 4\]"),
        ("index", case.ids, "one array for the picks and their places"),
        ("ends", filled(5), r"expert_start_loc of shape \[5, 1\]"),
        ("labels", filled(1024).to("meta"), "m_indices on device meta"),
    ):
        out = case.outputs(1024)
        setattr(out, name, wrong)
        with pytest.raises(ferry.InvalidArgument, match=text):
            case.scatter(out, True)
        untouched(out.rows)


KERNELS = """
def ep_gather(input_tensor, recv_topk_ids, recv_topk_weight, input_index, output_tensor): ...
def ep_scatter(recv_x, some_other_order): ...
"""
PROGRAM = """
import {0}, {1}
from sglang import user
print(user.ep_gather.__module__, user.ep_scatter.__module__)
"""


@cpu_only
@pytest.mark.parametrize(
    ("setting", "order"), [("1", ("deep_ep", "sglang.user")), ("1", ("sglang.user", "deep_ep")), ("", ("deep_ep",) * 2)]
)
def test_one_setting_switches_sglang_over(tmp_path, setting, order):
    theirs = "sglang.kernels.ops.moe.ep_moe_kernels"
    (tmp_path / "sglang/kernels/ops/moe").mkdir(parents=True)
    (tmp_path / f"{theirs.replace('.', '/')}.py").write_text(KERNELS)
    (tmp_path / "sglang/__init__.py").touch()
    (tmp_path / "sglang/user.py").write_text(f"from {theirs} import ep_gather, ep_scatter")
    settings = {"FERRY_SGLANG_PERMUTE": setting, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", PROGRAM.format(*order)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["ferry.sglang" if setting else theirs, theirs]
    assert ("SGLang keeps its ep_scatter" in done.stderr) == bool(setting)

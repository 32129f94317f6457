"""Seeded inputs that every rank can work out for every other, and what each should get, by plain loops."""

import torch
import torch.distributed as dist

from ranks import DEVICE


def same(found, expected):
    """Bit for bit."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert torch.equal(as_bytes(found), as_bytes(expected))


def as_bytes(tensor):
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def aligned(count, alignment):
    return -(-count // alignment) * alignment


def in_groups(x, group, a_word):
    """Padded with zeros to whole words of scales."""
    x = x.cpu().float()
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % (group * a_word))).unflatten(-1, (-1, group))


def largest_of(groups):
    return groups.abs().nan_to_num(nan=0).amax(-1, keepdim=True)


def quantized(x, power_of_two=False, group=128, packed=False):
    by_token = group == "token"
    groups = in_groups(x, x.shape[-1], 1) if by_token else in_groups(x, group, 4 if packed else 1)
    largest = largest_of(groups).clamp_min(1e-4)
    scales, factors = largest * torch.tensor(1 / 448), torch.tensor(448.0) / largest
    if power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
        factors = 1 / scales
    values = (groups * factors).clamp(-448, 448).flatten(-2)[..., : x.shape[-1]]
    scales = scales.squeeze(-1)
    if packed:
        scales = scales.view(torch.int32) >> 23
        scales = scales if by_token else scales.to(torch.uint8).view(torch.int32)
    return torch.where(values.isnan(), torch.nan, values).to(torch.float8_e4m3fn), scales


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def as_nvfp4(x, global_scale=1.0):
    groups, global_scale = in_groups(x, 16, 4), torch.tensor(global_scale)
    scales = (largest_of(groups) * torch.tensor(1 / 6) * global_scale).clamp_max(448).to(torch.float8_e4m3fn)
    values = (groups * torch.where(scales.float() == 0, 0, global_scale / scales.float())).flatten(-2)
    errors = (values.abs().clamp_max(6).double()[..., None] - E2M1).abs() + 1e-12 * (torch.arange(8) % 2)
    codes = torch.where(values.isnan(), 7, errors.argmin(-1) + 8 * values.signbit())
    rows = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return rows[..., : (x.shape[-1] + 1) // 2], scales.squeeze(-1).view(torch.int32)


class Batch:
    """Values are small integers and weights are eighths, so sums are exact in any order and any type."""

    def __init__(self, tokens, experts=12, picks=3, hidden=256, seed=0, dtype=torch.bfloat16, ids=None):
        self.rank, self.ranks, self.experts = dist.get_rank(), len(tokens), experts
        noise = torch.Generator().manual_seed(seed)
        self.all_x = [torch.randint(-2, 3, (count, hidden), generator=noise).to(dtype) for count in tokens]
        self.all_weights = [torch.randint(1, 5, (count, picks), generator=noise) / 8 for count in tokens]
        self.all_ids = []
        for count in tokens:
            chosen = torch.rand(count, experts, generator=noise).topk(picks).indices
            chosen = chosen.masked_fill(torch.rand(count, picks, generator=noise) < 0.1, -1)
            self.all_ids.append(chosen if ids is None else torch.tensor(ids).repeat(count, 1))
        self.owners = [rank for rank, part in enumerate(torch.arange(experts).tensor_split(self.ranks)) for _ in part]
        self.x, self.ids, self.weights = (
            every[self.rank].to(DEVICE) for every in (self.all_x, self.all_ids, self.all_weights)
        )

    @property
    def local(self):
        return [expert for expert, owner in enumerate(self.owners) if owner == self.rank]

    def picks_here(self):
        """For each local expert, its (source, token, k) in order."""
        return [
            [(source, *pick) for source, ids in enumerate(self.all_ids) for pick in (ids == expert).nonzero().tolist()]
            for expert in self.local
        ]

    def counts(self, alignment=1):
        return [aligned(len(picks), alignment) for picks in self.picks_here()]

    def tokens_here(self):
        return sorted({(source, token) for picks in self.picks_here() for source, token, _ in picks})

    def rows_of(self, places, every=None):
        every = every or self.all_x
        return torch.cat([every[0][:0], *(every[source][token : token + 1] for source, token, *_ in places)])

    def check_compact(self, rows, ids, weights=None):
        here = self.tokens_here()
        same(rows[: len(here)], self.rows_of(here))
        local = {expert: index for index, expert in enumerate(self.local)}
        expected = self.rows_of(here, self.all_ids).apply_(lambda expert: local.get(expert, -1))
        assert ids[: len(here)].tolist() == expected.tolist()
        assert (ids[len(here) :] == -1).all()
        if weights is not None:
            same(weights[: len(here)], self.rows_of(here, self.all_weights) * (expected >= 0))

    def check_grouped(self, rows, ends, weights=None, every=None):
        """`rows` is two-dimensional, and `ends` says where each expert's end."""
        for picks, end in zip(self.picks_here(), ends.tolist(), strict=True):
            same(rows[end - len(picks) : end], self.rows_of(picks, every))
            if weights is not None:
                assert weights[end - len(picks) : end].tolist() == [self.all_weights[s][t, k] for s, t, k in picks]

    def check_slabs(self, rows, counts, every=None):
        assert counts.tolist() == self.counts()
        self.check_grouped(rows.flatten(0, 1), counts.cpu() + torch.arange(len(rows)) * rows.shape[1], None, every)

    def times(self, factors):
        return (self.x.float() * factors.to(DEVICE).float().reshape(-1, 1)).to(self.x.dtype) + 0

    def once_a_rank(self):
        """What a compact round trip gives, if the experts return their input."""
        return self.times(torch.tensor([len({self.owners[e] for e in row if e >= 0}) for row in self.ids.tolist()]))

    def once_a_pick(self):
        return self.times((self.ids >= 0).sum(1))

    def picks_on(self, rank):
        return torch.tensor([*(owner == rank for owner in self.owners), False], device=DEVICE)[self.ids]

    def weighted(self, without=None):
        """`without` is a rank that is masked."""
        return self.times((self.weights * (self.ids >= 0) * ~self.picks_on(without)).sum(1))

    def become(self, other):
        """Takes on another batch's values in place, for a graph's replay."""
        for name in ("x", "ids", "weights"):
            getattr(self, name).copy_(getattr(other, name))
        self.all_x, self.all_ids, self.all_weights = other.all_x, other.all_ids, other.all_weights

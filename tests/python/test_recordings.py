"""A layer's picks, recorded and then replayed by `ferry bench`."""

import json
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.numpy import load_file, save_file

import ferry
from batch import Batch
from ranks import cpu_only, run

BENCH = [Path(ferry.__file__).parent / "ferry-bench", "--device", "cpu", "--calls", "1", "--runs", "1", "--no-baseline"]
# Of 4 experts on 2 ranks: 2 of rank 0's tokens cross, and 1 of rank 1's, whose last token is padding.
PICKS = numpy.array([[[0, 1], [2, 3], [3, -1]], [[2, 3], [0, 3], [-1, -1]]])


def bench(path, *flags):
    command = [*BENCH, "--json", "--layout", "compact", "--dispatch", "bf16", "--recording", path, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def replayed(path, *flags):
    """The shape, and the tokens that crossed to another rank."""
    done = bench(path, *flags)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    crossed = report["results"][0]["link_bytes"] // (2 * report["hidden"])
    return report["ranks"], report["tokens"], report["experts"], report["topk"], crossed


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_a_recording_holds_every_ranks_calls(tmp_path, suffix):
    path = tmp_path / f"picks{suffix}"

    def body(rank):
        calls = [Batch([5, 0], hidden=16, seed=1), Batch([2, 3], hidden=16, seed=2)]
        with ferry.Group() as group:
            weights = torch.ones(6, 8, 16).bfloat16(), torch.ones(6, 16, 4).bfloat16()
            layers = torch.nn.ModuleList(ferry.nn.MoE(group, 12, *weights) for _ in range(2)).to(group.device)
            with ferry.nn.record(layers) as recording:
                for batch in calls:
                    layers[0](batch.x, batch.ids, batch.weights)
                    layers[1](batch.x, picks=batch.ids.flip(1), weights=batch.weights)
            layers[0](batch.x, batch.ids, batch.weights)
            recording.save(path)
        if rank == 0:
            first, second = (torch.cat([batch.all_ids[source] for batch in calls]).numpy() for source in (0, 1))
            expected = numpy.stack([first, numpy.pad(second, ((0, 4), (0, 0)), constant_values=-1)])
            saved = numpy.load(path) if suffix == ".npy" else [load_file(path)[name] for name in "01"]
            assert numpy.array_equal(saved, [expected, expected[..., ::-1]])
            crossed = (first >= 6).any(1).sum() + ((second >= 0) & (second < 6)).any(1).sum()
            assert replayed(path, *(["--experts", "12"] if suffix == ".npy" else [])) == (2, 7, 12, 3, crossed)

    run(2, body)


@cpu_only
def test_bench_takes_any_form_of_picks(tmp_path):
    path, other = tmp_path / "picks.npy", numpy.tile([0, 3], (2, 3, 1))
    for array, flags in (
        (PICKS.astype("int32"), ()),
        (numpy.asfortranarray(PICKS), ()),
        (PICKS.reshape(6, 2), ()),
        (numpy.stack([other, PICKS]), ("--layer", "1")),
        (numpy.asfortranarray(numpy.stack([other, PICKS])), ("--layer", "1")),
    ):
        numpy.save(path, array)
        expected = (2, 3, 4, 2, 3) if array.ndim > 2 else (2, 3, 4, 2, 2)  # flat: 2 tokens and then 3
        assert replayed(path, "--experts", "4", *flags) == expected
    numpy.save(path, PICKS)
    assert replayed(path, "--experts", "4", "--tokens", "1") == (2, 1, 4, 2, 0)
    assert replayed(path, "--experts", "4", "--ranks", "1") == (1, 5, 4, 2, 0)

    path = tmp_path / "picks.safetensors"
    save_file({"layer.10": other.astype("int32"), "layer.9": PICKS, "a": PICKS.astype("float32")}, path)
    for flags, crossed in (((), 3), (("--layer", "layer.10"), 6), (("--layer", "10"), 6)):
        assert replayed(path, "--experts", "4", *flags)[-1] == crossed


@cpu_only
def test_bench_says_what_is_wrong_with_a_file(tmp_path):
    path = tmp_path / "picks.npy"

    def complaint(*flags):
        done = bench(path, *flags)
        assert done.returncode > 0
        assert str(path) in done.stderr
        return done.stderr

    for array, flags, text in (
        (PICKS, (), "its ids reach 3; pass the model's --experts"),
        (PICKS, ("--experts", "3"), "its ids are -1 to 3; expected -1 to 2"),
        (PICKS, ("--layer", "2"), "it has no layer 2"),
        (PICKS.astype("float32"), (), "its dtype is <f4"),
        (PICKS.astype(">i4"), (), "its dtype is >i4"),
        (PICKS.flatten(), (), "its shape is [12]"),
        (PICKS[:, :0], (), "it has no picks"),
    ):
        numpy.save(path, array)
        assert text in complaint(*flags)
    numpy.save(path, PICKS)
    whole = path.read_bytes()
    for size in (0, 7, 20, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert ("cut short" if size else "empty") in complaint()
    path.write_text("0,1\n2,3\n")
    assert "neither .npy nor safetensors" in complaint()
    save_file({"layer.3": PICKS, "layer.4": PICKS}, path)
    assert "--layer 1 does not name one of layer.3, layer.4" in complaint("--layer", "1")

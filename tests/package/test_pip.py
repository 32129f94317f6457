"""Each of pip's ways gives a package that works outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


@pytest.mark.parametrize("way", ["folder", "wheel", "git"])
def test_install(way, tmp_path):
    source = f"git+file://{CHECKOUT}" if way == "git" else CHECKOUT
    if way == "wheel":
        pip("wheel", source, "--wheel-dir", tmp_path)
        (source,) = tmp_path.glob("ferry_ep-*.whl")
    site = tmp_path / "site"
    pip("install", source, "--target", site)

    def output_of(*command, path=site):
        settings = os.environ | {"PYTHONPATH": str(path)}
        return subprocess.run(command, env=settings, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    compat = output_of(site / "bin/ferry", "compat-path").strip()
    assert Path(compat).is_relative_to(site)
    report = output_of(site / "bin/ferry", "doctor", path=f"{compat}:{site}")
    assert "ok   `import deep_ep` gives Ferry's" in report
    assert "ok   round trip" in report
    assert "every element matched" in output_of(site / "bin/ferry", "bench", "--tokens", "8", "--no-baseline")
    assert (site / "ferry/py.typed").exists()

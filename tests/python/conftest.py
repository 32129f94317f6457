import os
import sys
import tempfile
from pathlib import Path

import pytest

# Ranks are forked, so this process must never touch CUDA: not even to ask whether there is a GPU.
os.environ.setdefault("FERRY_DEVICE", "cpu")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Inductor's cache does not notice when a fake kernel changes its sizes.
COMPILER_CACHE = tempfile.TemporaryDirectory(prefix="ferry-inductor-")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = COMPILER_CACHE.name
pytest.register_assert_rewrite("batch")

import torch._dynamo  # noqa: E402, F401  # once here, and not in every rank

import ferry  # noqa: E402

sys.path.insert(0, str(Path(ferry.__file__).parent / "compat"))

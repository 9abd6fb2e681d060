"""The values of --kernels."""

import functools
import platform
import tempfile
from pathlib import Path

from server import launch
from tiny_models import write_checkpoint

VECTOR_KERNELS = {"x86_64": ["avx512-bf16", "avx512", "avx-vnni", "avx2"], "aarch64": ["neon-i8mm", "neon"]}
KERNELS = [*VECTOR_KERNELS.get(platform.machine(), []), "ref"]


@functools.cache
def runnable_kernels():
    """Those that this CPU can run."""
    names = []
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder))
        for name in KERNELS:
            with launch(model, "--kernels", name) as server:
                if server.wait_for_start():
                    names.append(name)
                else:
                    assert "cannot run on this CPU" in server.log()
    assert "ref" in names
    return names

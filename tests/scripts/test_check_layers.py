import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def check(root):
    return subprocess.run(
        [sys.executable, ROOT / "scripts/check_layers.py", root], capture_output=True, text=True
    )


def project(root, path, line):
    (root / "CMakeLists.txt").write_text((ROOT / "CMakeLists.txt").read_text())
    source = root / "src" / path
    source.parent.mkdir(parents=True)
    source.write_text(f"#pragma once\n{line}\n")
    return root


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("engine/a.cpp", '#include "scheduler/scheduler.h"'),
        ("scheduler/a.cpp", '#include "plan/step.h"'),
        ("device/cpu/a.h", '#include "device/device.h"'),
        ("base/a.cpp", "#include <fmt/core.h>"),
        ("base/a.cpp", '// #include "engine/engine.h"'),
    ],
)
def test_allows(tmp_path, path, line):
    result = check(project(tmp_path, path, line))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("path", "line", "message"),
    [
        ("base/a.cpp", '#include "plan/step.h"', "src/base/a.cpp:2: base may not include plan/step.h"),
        ("device/cpu/a.inc", " #  include <worker/worker.h>", "device may not include worker/worker.h"),
        ("scheduler/a.h", '#include "worker/worker.h"', "scheduler may not include worker/worker.h"),
        ("base/a.cpp", '#include "base/../http/server.h"', "base may not include"),
        ("base/a.cpp", '#include "../http/server.h"', "without '..'"),
        ("extras/a.cpp", "", "'extras' is not in CLEAVE_LAYERS"),
    ],
)
def test_refuses(tmp_path, path, line, message):
    result = check(project(tmp_path, path, line))
    assert result.returncode == 1
    assert message in result.stderr

"""usage: check_layers.py [ROOT]

Checks that each folder of src/ includes only the layers before it in CMakeLists.txt's CLEAVE_LAYERS.
"""

import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The scheduler can be simulated only while it knows nothing of models, devices or text.
NARROWED = {"scheduler": ["base", "plan"]}

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def allowed_layers(root: Path) -> dict[str, list[str]]:
    listed = re.search(r"set\(CLEAVE_LAYERS\s([^)]+)\)", (root / "CMakeLists.txt").read_text())
    if listed is None:
        sys.exit("CMakeLists.txt does not set CLEAVE_LAYERS")
    layers = listed[1].split()
    return {layer: [*NARROWED.get(layer, layers[:at]), layer] for at, layer in enumerate(layers)}


def violations(root: Path) -> Iterator[str]:
    allowed = allowed_layers(root)
    for path in sorted(path for path in (root / "src").rglob("*") if path.is_file()):
        name = path.relative_to(root)
        layer = name.parts[1]
        if layer not in allowed:
            yield f"{name}: '{layer}' is not in CLEAVE_LAYERS"
            continue
        for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
            if not (include := INCLUDE.match(line)):
                continue
            target = posixpath.normpath(include[1]).split("/")[0]
            if target == "..":
                yield f"{name}:{number}: name {include[1]} from src/, without '..'"
            elif target in allowed and target not in allowed[layer]:
                yield f"{name}:{number}: {layer} may not include {include[1]}"


if __name__ == "__main__":
    found = list(violations(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent))
    sys.exit("\n".join(found) or 0)

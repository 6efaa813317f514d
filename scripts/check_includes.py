"""Checks that includes point one way, and that CUDA's, MPI's and XGrammar's headers stay in their folders."""

import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# A folder may include its own headers, and those of any folder on an earlier level. Names with a space
# between them count as one folder.
LEVELS = [
    ["core"],
    [
        "backend backend/args backend/cpu backend/cpu/kernels backend/cuda backend/cuda/kernels",
        "text",
        "checkpoint",
    ],
    ["checkpoint/formats", "text/chat", "text/grammar"],
    ["checkpoint/shards", "checkpoint/quantizers"],
    ["checkpoint/layouts"],
    ["models models/layers", "parallel"],
    ["models/families"],
    ["models/loading"],
    ["engine/scheduling", "convert"],
    ["engine/decoding"],
    ["engine/speculation"],
    ["engine", "protocol"],
    ["engine/gpu_check"],
    ["engine/runtime"],
    ["job", "measure", "cli"],
    ["compat", "api"],
    ["tools", "examples"],
]
PLACE_OF = {
    folder: (level, part) for level, parts in enumerate(LEVELS) for part in parts for folder in part.split()
}
CONFINED = {
    r"mpi\.h": "src/parallel/",
    r"(cuda\w*|cublas\w*|nccl|nvtx3/\w+)\.h|backend/cuda/.*": "src/backend/cuda/",
    r"xgrammar/.*|json_schema_converter\.h|support/.*": "src/text/grammar/",
    r"backend/cpu/(?!cpu_backend\.h).*": "src/backend/cpu/",
}


def problems(name: str, text: str) -> Iterator[str]:
    own = posixpath.dirname(name.removeprefix("src/")) if name.startswith("src/") else name.split("/")[0]
    if own not in PLACE_OF:
        yield f"{name} is in a folder that has no level; add {own} to LEVELS"
        return
    level, part = PLACE_OF[own]
    for header in re.findall(r'^\s*#\s*include [<"](.+)[>"]', text, re.MULTILINE):
        other = posixpath.dirname(header)
        other_level, other_part = PLACE_OF.get(other, (-1, ""))
        if other_part != part and other_level >= level:
            yield f"{name} includes {header}, but {other} is not below {own}"
        for pattern, folder in CONFINED.items():
            if re.fullmatch(pattern, header) and not name.startswith(folder):
                yield f"{name} includes {header}, which belongs only under {folder}"


def main() -> int:
    found = [
        problem
        for folder in ("src", "tools", "examples")
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".h", ".cpp", ".cu", ".cuh")
        for problem in problems(str(path.relative_to(ROOT)), path.read_text())
    ]
    print("\n".join(found) or "includes point one way")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())

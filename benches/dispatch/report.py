"""Counts what one dispatch costs, with callgrind. Usage: report.py PROGRAM"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = 10_000
TARGET_INSTRUCTIONS = 300


def profile(program: str, dimensions: int) -> tuple[float, float, int]:
    """Instructions and atomic instructions for each call, and how many allocator functions ran at all."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "callgrind.out"
        options = ["--toggle-collect=measured*", "--collect-bus=yes", "--compress-strings=no"]
        command = ["valgrind", "--quiet", "--tool=callgrind", f"--callgrind-out-file={output}", *options]
        subprocess.run([*command, program, str(dimensions), str(CALLS)], check=True, stdout=subprocess.DEVNULL)
        text = output.read_text()
    instructions, atomics = [*re.findall(r"^totals: (.*)$", text, re.MULTILINE)[0].split(), "0"][:2]
    allocators = re.findall(r"^fn=(?:malloc|calloc|realloc|posix_memalign)\b", text, re.MULTILINE)
    return int(instructions) / CALLS, int(atomics) / CALLS, len(allocators)


def main(program: str) -> None:
    print("\n### Dispatch of three tensors to an empty kernel, the caller's loop included\n")
    print("| Dimensions | Instructions | Target | Atomic instructions | Allocates | ns |")
    print("| ---: | ---: | ---: | ---: | --- | ---: |")
    for dimensions in (1, 2, 4):
        instructions, atomics, allocators = profile(program, dimensions)
        nanoseconds = subprocess.check_output([program, str(dimensions), "10000000"], text=True).strip()
        cells = [
            dimensions,
            f"{instructions:.0f}",
            TARGET_INSTRUCTIONS,
            f"{atomics:.0f}",
            "yes" if allocators else "no",
        ]
        print("|", " | ".join(map(str, [*cells, nanoseconds])), "|")


if __name__ == "__main__":
    main(sys.argv[1])

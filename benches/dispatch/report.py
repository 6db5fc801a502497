"""Counts what one dispatch costs, with callgrind. Usage: report.py PROGRAM"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = 10_000
TARGET_INSTRUCTIONS = 300


def profile(call: list[str]) -> tuple[float, float, int]:
    """Instructions and atomic instructions for each call, and how many allocator functions ran at all."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "callgrind.out"
        options = ["--toggle-collect=opdock_dispatch", "--collect-bus=yes", "--compress-strings=no"]
        command = ["valgrind", "--quiet", "--tool=callgrind", f"--callgrind-out-file={output}", *options]
        subprocess.run([*command, *call, str(CALLS)], check=True, stdout=subprocess.DEVNULL)
        text = output.read_text()
    instructions, atomics = [*re.findall(r"^totals: (.*)$", text, re.MULTILINE)[0].split(), "0"][:2]
    allocators = re.findall(r"^fn=(?:malloc|calloc|realloc|posix_memalign)\b", text, re.MULTILINE)
    return int(instructions) / CALLS, int(atomics) / CALLS, len(allocators)


def main(program: str) -> None:
    print("\n### Dispatch of three tensors to an empty kernel\n")
    print("| Tensors | Instructions | Target | Atomic instructions | Allocates | ns |")
    print("| --- | ---: | ---: | ---: | --- | ---: |")
    for dimensions, layout in [(1, "contiguous"), (2, "contiguous"), (4, "contiguous"), (4, "channels-last")]:
        call = [program, str(dimensions), layout]
        instructions, atomics, allocators = profile(call)
        nanoseconds = subprocess.check_output([*call, "5000000"], text=True).strip()
        cells = [
            f"{dimensions}-D {layout}",
            f"{instructions:.0f}",
            TARGET_INSTRUCTIONS,
            f"{atomics:.0f}",
            "yes" if allocators else "no",
        ]
        print("|", " | ".join(map(str, [*cells, nanoseconds])), "|")


if __name__ == "__main__":
    main(sys.argv[1])

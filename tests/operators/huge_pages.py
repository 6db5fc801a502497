"""What the kernel says of a mapping's pages."""

import re
from pathlib import Path


def assert_asks_for_huge_pages(address):
    """A kernel that was built without transparent huge pages refuses the advice."""
    mappings = re.findall(r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    (flags,) = [flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16)]
    assert ("hg" in flags.split()) == Path("/sys/kernel/mm/transparent_hugepage").exists()

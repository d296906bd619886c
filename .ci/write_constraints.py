"""Turns pip's installation report into the lock file. `make lock` runs it."""

import json
import re
import sys
from pathlib import Path

from packaging.utils import canonicalize_name

HEADING = "# The versions that `make install` and `make lab` install. `make lock` writes this file.\n"
# The build of torch depends on the hardware, and each build sets its own versions of these.
UNPINNED = re.compile(r"nbfinetune|torch|triton|setuptools|cuda-.*|nvidia-(?!ml-py).*")


def constraints(report: Path) -> str:
    packages = [entry["metadata"] for entry in json.loads(report.read_text())["install"]]
    versions = {canonicalize_name(package["name"]): package["version"] for package in packages}
    pins = [f"{name}=={versions[name]}\n" for name in sorted(versions) if not UNPINNED.fullmatch(name)]
    return "".join([HEADING, *pins])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(constraints(Path(sys.argv[1])))

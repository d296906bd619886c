"""The lock file that `make lab` installs from."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LINES = (ROOT / "constraints.txt").read_text().splitlines()[1:]


def test_each_line_is_a_name_and_a_public_version():
    assert LINES and not [line for line in LINES if not re.fullmatch(r"[a-z0-9-]+==[\w.]+", line)]


def test_each_dependency_but_torch_is_pinned_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(line.split("==") for line in LINES)
    assert not pins.keys() & {"torch", "triton"}
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        if needed.name not in ("torch", "triton"):
            assert pins[canonicalize_name(needed.name)] in needed.specifier, f"{needed}: run `make lock`"

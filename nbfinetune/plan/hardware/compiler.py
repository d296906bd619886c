"""Whether Triton can build its kernels' launchers on this machine. Nothing here imports it."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path


def triton_obstacle() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler; install gcc, or set CC"
    # Where Triton looks. Debian's own scheme points at /usr/local, which has no headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_paths(scheme)["include"], "Python.h").is_file():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}"
        return f"Triton needs Python.h; install {package}-dev (on Red Hat, {package}-devel)"
    return None

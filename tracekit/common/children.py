"""Starts one of tracekit's own modules as a child process."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any


def start_module(
    module: str, *arguments: str | bytes, settings: Mapping[str, str] = {}, **popen_options: Any
) -> subprocess.Popen[bytes]:
    """The child imports the same tracekit as this process. `settings` are added to its environment."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OPENBLAS_NUM_THREADS": "1",  # numpy would start a thread for each core
        **settings,
    }
    return subprocess.Popen([sys.executable, "-P", "-m", module, *arguments], env=environment, **popen_options)

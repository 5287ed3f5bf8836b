"""Shared helpers that time a command and describe the machine. Linux only."""

import importlib.metadata
import os
import platform
import re
import subprocess
import tempfile
import time
from pathlib import Path

from sevjax.core.parallel import count_usable_cores


def run_command(*command, **environment):
    """Returns the command's wall time and peak memory. Its output is shown only if it fails."""
    start_time, environment = time.perf_counter(), os.environ | environment
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode()[-3000:]}")
    return {"seconds": time.perf_counter() - start_time, "peak_memory_mb": usage.ru_maxrss // 1024}


def describe_machine(*packages):
    """Returns the processor, its usable cores, and the versions of Python and `packages`."""
    return {
        "processor": re.findall(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[0],
        "cores": count_usable_cores(),
        "python": platform.python_version(),
    } | {name: importlib.metadata.version(name) for name in packages}

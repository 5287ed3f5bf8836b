"""Configures a command's process: huge pages, BLAS threads and the garbage collector.

These functions do nothing when sevjax is called from another program.
"""

import atexit
import gc
import os
import platform
import sys


def configure_process() -> None:
    """Configures the process to run a network. Call it first, since it may restart the process."""
    if not _is_sevjax_command():
        return
    # XLA maps its scratch memory again at each step, which takes a third of the step with small
    # pages. glibc reads this variable only at startup, and a value set by the user is kept.
    if "GLIBC_TUNABLES" not in os.environ and platform.libc_ver()[0] == "glibc":
        environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    reduce_garbage_collection()
    # After each matmul, OpenBLAS threads would spin for 2²⁸ cycles on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


def reduce_garbage_collection() -> None:
    """Raises the collection threshold, and skips the collection at exit.

    Scanning modules and traces otherwise takes a tenth of startup. Reference counting frees arrays.
    """
    if _is_sevjax_command():
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)


def _is_sevjax_command() -> bool:
    entry_point = sys.orig_argv[-len(sys.argv) :][0]
    return entry_point.rpartition("/")[2] in ("sevjax", "sevjax.main")

"""Describes the software and hardware environment of a run."""

import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

import jax

from sevjax.core.parallel import count_usable_cores

_JAX_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpyro", "grain")
PACKAGES = ("sevjax", *_JAX_PACKAGES, "numpy", "scipy", "pillow")


def describe_environment() -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "packages": {name: importlib.metadata.version(name) for name in PACKAGES},
        "commit": get_current_commit(),
        "machine": platform.machine(),
        "cpu_cores": count_usable_cores(),
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "hosts": jax.process_count(),
    }


def get_current_commit() -> str | None:
    """Returns the commit of the checkout or of an installation from git, or None for a wheel."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        origin = importlib.metadata.distribution("sevjax").read_text("direct_url.json") or "{}"
        return json.loads(origin).get("vcs_info", {}).get("commit_id")
    command = "git describe --always --dirty"
    result = subprocess.run(command, shell=True, cwd=root, capture_output=True, text=True)
    return result.stdout.strip() or None

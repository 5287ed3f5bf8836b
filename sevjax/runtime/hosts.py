"""Synchronizes the hosts of a TPU slice or Slurm job, and limits output to the primary host.

JAX's collectives time out after two to five minutes, but building an image cache can take hours.
The barriers here use JAX's coordination service instead, whose heartbeats still detect a dead host.
"""

import contextlib
import itertools
import json
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
from jax._src.distributed import global_state  # JAX has no public name for its service's client.
from tqdm import tqdm

from sevjax.errors import InputError

BARRIER_TIMEOUT_SECONDS = 24 * 3600
WAIT_WARNING_SECONDS = 60.0
# Every host reaches the same barriers in the same order, so a counter identifies each.
_barrier_ids = itertools.count()
logger = logging.getLogger(__name__)


def is_primary() -> bool:
    """Returns whether this is the host that reports progress and writes files."""
    return jax.process_index() == 0


def join_hosts(**cluster: Any) -> None:
    """Joins the other hosts. JAX detects a TPU slice or Slurm job unless `cluster` is given."""
    # The trainer handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(initialization_timeout=BARRIER_TIMEOUT_SECONDS, **cluster)
    start_backend()
    if not is_primary():
        logging.getLogger("sevjax").setLevel(logging.WARNING)


def start_backend() -> None:
    """Initializes JAX's backend on all hosts at once, before slow work can delay one of them."""
    gather_from_hosts("starting")
    jax.devices()


def gather_from_hosts(activity: str, value: Any = None) -> list[Any]:
    """Waits until all hosts finish `activity`, and returns each host's JSON `value` by index."""
    with synchronize_hosts(activity) as values:
        values.append(value)
    return values


@contextlib.contextmanager
def synchronize_hosts(activity: str) -> Iterator[list[Any]]:
    """Runs a block that ends in a barrier, and that fails on all hosts if it fails on one.

    Yields:
      A list. After the block, it contains the values that all hosts appended, by process index.
    """
    values: list[Any] = []
    if not jax.distributed.is_initialized():
        yield values
        return
    prefix = f"sevjax/{next(_barrier_ids)}/"
    client: Any = global_state.client
    result = None
    try:
        yield values
        result = values
    finally:
        client.key_value_set(f"{prefix}{global_state.process_id}", json.dumps(result))
    values[:] = itertools.chain(*_wait_for_hosts(client, prefix, activity))


def validate_identical(subject: str, properties: dict[str, Any]) -> None:
    """Raises on every host unless all hosts have the same `properties` of `subject`."""
    first, *others = gather_from_hosts(f"describing its {subject}", properties)
    for host, other in enumerate(others, 1):
        if differing := [name for name in first if other[name] != first[name]]:
            raise InputError(
                f"Hosts 0 and {host} have different {subject}: they differ in "
                f"{', '.join(differing)}. Give every host the same files."
            )


def _wait_for_hosts(client: Any, prefix: str, activity: str) -> list[list[Any]]:
    hosts, start_time, has_warned = range(global_state.num_processes), time.monotonic(), False
    while True:
        entries = client.key_value_dir_get(prefix)
        results = {int(key.rpartition("/")[2]): json.loads(value) for key, value in entries}
        if failed := [host for host, result in results.items() if result is None]:
            raise InputError(f"Host {min(failed)} failed while {activity}; see its log.")
        pending = ", ".join(str(host) for host in hosts if host not in results)
        if not pending:
            return [results[host] for host in hosts]
        elapsed = time.monotonic() - start_time
        if elapsed > BARRIER_TIMEOUT_SECONDS:
            raise InputError(
                f"After {elapsed / 3600:.0f} hours, host {pending} is still {activity}. Read its "
                "log, then run the same command again."
            )
        if elapsed > WAIT_WARNING_SECONDS and not has_warned:
            logger.warning("Waiting for host %s, still %s.", pending, activity)
            has_warned = True
        # Unlike a blocking call, polling lets signal handlers run.
        time.sleep(min(0.01 + elapsed / 10, 5))


def make_progress_bar(name: str, example_count: int, **options: Any) -> tqdm:
    """Returns a bar that shows on the primary host if `name` is set, and rarely redraws in logs."""
    return tqdm(
        desc=name,
        total=example_count,
        unit=" images",
        mininterval=0.5 if sys.stderr.isatty() else 15,
        maxinterval=60,
        disable=not (name and is_primary()),
        **options,
    )

"""Tests that one device, four devices and two hosts train the same Bayesian network.

When run as a script, this file is one of their worker processes.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import chex
import jax
import numpy as np
import pandas as pd
import portpicker
import pytest
from flax import linen as nn

import sevjax

SETTINGS = {
    "data.name": "phantoms",
    "data.image_size": 16,
    "data.max_images": 42,
    "model.name": "custom",
    "model.pretrained": False,
    "train.epochs": 2,
    "train.batch_size": 8,
    "train.optimizer": "sgd",
    "train.learning_rate": 0.02,
    "inference.method": "mean_field",
    "inference.fit": "joint",
    "inference.estimator": "flipout",
    "inference.samples": 4,
    "evaluation.unfamiliar_images": 0,
}
INJECT_FAULTS = -1


class BatchNormNetwork(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.relu(nn.BatchNorm(not train, momentum=0.5)(nn.Conv(4, (3, 3), 2)(x)))


def get_config():
    from sevjax.config import default_config

    config = default_config()
    config.model.module = BatchNormNetwork()
    return config


def launch_process(run_directory, devices, *cluster):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.02",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
    }
    command = [sys.executable, __file__, str(run_directory), *cluster]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def launch_hosts(run_directory, fatal_steps=(0, 0)):
    """Starts two hosts. Each gets SIGKILL after its step in `fatal_steps`, unless that is 0."""
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    return [
        launch_process(run_directory, 1, address, str(host), str(step))
        for host, step in enumerate(fatal_steps)
    ]


def collect_output(processes):
    """Returns each process's stdout and stderr. A timeout fails the test."""
    try:
        return [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()


def wait_for_success(*processes):
    """Asserts that all processes succeed, and returns the steps that the first one ran."""
    streams = collect_output(processes)
    assert not any(process.returncode for process in processes), streams
    return [int(step) for step in re.findall(r"^step (\d+)$", streams[0][0], re.MULTILINE)]


def assert_same_model(run_directory, reference, devices, hosts):
    from sevjax.experiment.saved_model import SavedModel

    environment = json.loads((run_directory / "report.json").read_text())["environment"]
    assert (environment["devices"], environment["hosts"]) == (devices, hosts)
    posteriors = (SavedModel.load(run).posterior for run in (run_directory, reference))
    chex.assert_trees_all_close(*posteriors, atol=1e-5, rtol=1e-4)
    tables = (pd.read_csv(run / "predictions.csv") for run in (run_directory, reference))
    pd.testing.assert_frame_equal(*tables, atol=1e-3)


def copy_half_finished_run(source, run_directory):
    shutil.copytree(source, run_directory)
    shutil.rmtree(run_directory / "checkpoints" / "weights" / "12")
    for name in ("report.json", "model.safetensors", "predictions.csv"):
        (run_directory / name).unlink()
    return run_directory


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("one_device")
    wait_for_success(launch_process(run_directory, 1))
    return run_directory


def test_four_devices_match_one_device_and_share_checkpoints(one_device, tmp_path):
    wait_for_success(launch_process(tmp_path / "four", 4))
    assert_same_model(tmp_path / "four", one_device, 4, 1)
    for source, devices in ((tmp_path / "four", 1), (one_device, 4)):
        run_directory = copy_half_finished_run(source, tmp_path / f"resumed_on_{devices}")
        wait_for_success(launch_process(run_directory, devices))
        assert_same_model(run_directory, one_device, devices, 1)
    # This process has two devices, unlike either run.
    images = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 1), np.uint8)
    models = (sevjax.load_run(run, config=__file__) for run in (tmp_path / "four", one_device))
    np.testing.assert_allclose(*(model.sample(images) for model in models), atol=1e-3)


@pytest.fixture(scope="module")
def faulty_hosts(tmp_path_factory):
    """Returns a run directory and each host's output, after the faults of `inject_faults`."""
    run_directory = tmp_path_factory.mktemp("two_hosts")
    hosts = launch_hosts(run_directory, fatal_steps=(INJECT_FAULTS, INJECT_FAULTS))
    streams = collect_output(hosts)
    assert not any(host.returncode for host in hosts), streams
    return run_directory, streams


@pytest.fixture(scope="module")
def two_hosts(faulty_hosts):
    return faulty_hosts[0]


def test_hosts_detect_data_mismatch_propagate_failure_and_wait_for_slow_host(faulty_hosts):
    (first, first_errors), (second, _) = faulty_hosts[1]
    for output in first, second:
        assert "error: Hosts 0 and 1 have different data: they differ in pixels." in output
    assert "error: Host 1 failed while loading the data" in first
    assert "error: No such directory" in second
    assert re.search(r"error: After \d+ hours, host 1 is still sleeping", first)
    assert "Waiting for host 1, still loading the data." in first_errors


def test_two_hosts_match_one_device(two_hosts, one_device):
    assert_same_model(two_hosts, one_device, 2, 2)


def test_killed_host_stops_job_and_run_resumes_from_checkpoint(two_hosts, tmp_path):
    survivor, killed = launch_hosts(tmp_path, fatal_steps=(0, 9))
    output, errors = collect_output([survivor, killed])[0]
    assert killed.returncode == -signal.SIGKILL and survivor.returncode, errors
    assert "step 8" in output
    assert wait_for_success(*launch_hosts(tmp_path)) == [7, 8, 9, 10, 11, 12]
    for name in ("predictions.csv", "model.safetensors"):
        assert (tmp_path / name).read_bytes() == (two_hosts / name).read_bytes()


def inject_faults(train, is_second):
    """Gives the second host different pixels, then no data, a timeout, and a slow data loader."""
    from jax._src.xla_bridge import backends_are_initialized

    from sevjax.errors import InputError
    from sevjax.runtime import hosts
    from sevjax.training import run

    load_dataset = run.reload_dataset

    def load_modified_data(*options):
        dataset = load_dataset(*options)
        object.__setattr__(dataset, "compute_pixel_checksum", lambda: 0)
        return dataset

    def load_missing_data(*_):
        raise InputError("No such directory")

    def load_slowly(*options):
        # JAX waits only two minutes for a host to start its backend, so that must precede loading.
        assert backends_are_initialized()
        time.sleep(3)
        return load_dataset(*options)

    @contextlib.contextmanager
    def print_input_error():
        try:
            yield
        except InputError as error:
            print("error:", error)

    for loader in load_modified_data, load_missing_data:
        run.reload_dataset = loader if is_second else load_dataset
        with print_input_error():
            train()
    with (
        print_input_error(),
        mock.patch.object(hosts, "BARRIER_TIMEOUT_SECONDS", 0.1),
        hosts.synchronize_hosts("sleeping"),
    ):
        time.sleep(2 * is_second)
    hosts.WAIT_WARNING_SECONDS, run.reload_dataset = 0.1, load_slowly if is_second else load_dataset


if __name__ == "__main__":
    run_directory, *cluster = sys.argv[1:]
    address, host, fatal_step = cluster or (None, None, 0)
    if cluster:
        from sevjax.runtime.hosts import join_hosts

        join_hosts(
            coordinator_address=address,
            num_processes=2,
            process_id=int(host),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            # The delay before a surviving host exits. The command keeps JAX's 100 s default.
            heartbeat_timeout_seconds=10,
        )

    from sevjax.config import resolve
    from sevjax.training import loop
    from sevjax.training.run import run

    record_step = loop._TrainLoop._record_step

    def record_or_kill(self, *arguments):
        record_step(self, *arguments)
        print("step", self.progress.step, flush=True)
        if self.progress.step == int(fatal_step):
            signal.raise_signal(signal.SIGKILL)

    loop._TrainLoop._record_step = record_or_kill
    experiment = resolve(get_config(), SETTINGS)
    if int(fatal_step) == INJECT_FAULTS:
        inject_faults(lambda: run(experiment, run_directory), is_second=host == "1")
    run(experiment, run_directory)

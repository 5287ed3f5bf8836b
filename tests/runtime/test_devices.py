from types import SimpleNamespace

import jax
import numpy as np
import pytest

from sevjax.runtime import devices as devices_module
from sevjax.runtime.devices import DeviceMesh, FlagReducer


def test_mesh_groups_devices_by_process(monkeypatch):
    interleaved = [SimpleNamespace(id=index, process_index=index % 2) for index in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: interleaved)
    monkeypatch.setattr(devices_module, "Mesh", lambda devices, axis_names: devices)
    assert [device.id for device in DeviceMesh.from_batch_size(8).mesh] == [0, 2, 1, 3]


@pytest.mark.parametrize(("process_count", "delay"), [(1, 0), (2, 1)])
def test_flags_of_several_hosts_are_read_one_step_late(monkeypatch, process_count, delay):
    reducer = FlagReducer(DeviceMesh.from_batch_size(jax.device_count()))
    monkeypatch.setattr(jax, "process_count", lambda: process_count)
    submitted = np.random.default_rng(0).random((8, 2)) < 0.5
    results = [reducer.submit(flags) for flags in submitted.tolist()]
    assert results[delay:] == submitted[: len(submitted) - delay].tolist()
    assert reducer.flush(results[-1]) == submitted[-1].tolist()

import logging
import struct
import subprocess
import sys

from tensorboardX.proto.event_pb2 import Event

from sevjax.training.loop import write_scalars
from sevjax.training.run import run


def read_events(file):
    """Yields a TFRecord file's events. A record is a length, checksum, event and checksum."""
    content = file.read_bytes()
    while content:
        (length,) = struct.unpack_from("<Q", content)
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def test_tensorboard_records_every_short_epoch_and_absl_filter_is_removed(
    make_experiment, tmp_path
):
    report = run(make_experiment({"train.epochs": 6}), tmp_path)
    points = [
        (event.step, round(value.simple_value, 3))
        for file in sorted((tmp_path / "tensorboard").iterdir())
        for event in read_events(file)
        for value in event.summary.value
        if value.tag == "weights/loss"
    ]
    assert points == [(entry["epoch"], round(entry["loss"], 3)) for entry in report["history"]]
    error_record = logging.makeLogRecord({"exc_info": (ValueError, ValueError(), None)})
    assert len(points) == 6 and logging.getLogger("absl").filter(error_record)


def test_write_scalars_neither_imports_nor_hides_installed_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("Tensor = 'installed'")
    program = (
        "import sys, pathlib; sys.path.insert(0, sys.argv[1])\n"
        f"from {write_scalars.__module__} import write_scalars\n"
        "write_scalars(pathlib.Path(sys.argv[1], 'logs'), 'weights', 1, {'loss': 1.0})\n"
        "print('torch' in sys.modules); import torch; print(torch.Tensor)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output.split() == ["False", "installed"] and any((tmp_path / "logs").iterdir())

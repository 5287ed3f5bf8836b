"""Four architectures on ChestX-ray14 at 112 px, and then their ensemble.

    sevjax sweep --config=configs/ensemble.py --config.data.dir=DIR

On a subset of 5,116 images, expect a macro AUROC of 0.780 and a severity of 1.353 (two seeds). It
needs a GPU: on an H100 shared with up to 15 other runs, no run took over 6 minutes. Results:
docs/reference/models.md.
"""

from pathlib import Path

from sevjax.config import load_config

MEMBERS = ("densenet121", "convnext_tiny", "dinov2_small", "resnet50")


def get_config():
    config = load_config(Path(__file__).with_name("densenet.py"))
    config.demonstration = False
    config.data.image_size = 112
    return config


def get_sweep():
    members = {name: {"model.name": name} for name in MEMBERS}
    return members | {
        "ensemble": {"inference.method": "ensemble", "inference.member_runs": MEMBERS}
    }

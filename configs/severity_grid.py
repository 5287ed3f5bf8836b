"""Srivastava and Mishra's seven architectures under three losses, at a size for a few CPU cores.

    sevjax sweep --config=configs/severity_grid.py --config.data.dir=DIR

On a subset of 5,116 images, expect macro AUROCs of 0.59 to 0.73, with `hxe` the lowest for every
model, after 67 minutes of training on one core. Results: docs/methods/paper_reproduction.md.
"""

from sevjax.config import default_config
from sevjax.models.architectures import ARCHITECTURES
from sevjax.sweep import product

MODELS = (
    "resnet18",
    "mobilenet_v2",
    "shufflenet_v2",
    "densenet121",
    "resnet50",
    "efficientnet_b4",
    "wide_resnet50",
)
LOSSES = ("bce", "hxe", "tree_bce")


def get_config():
    config = default_config()
    config.train.recipe = "plain"
    config.data.image_size = 64
    config.train.epochs = 3
    config.train.learning_rate = 1e-3
    config.evaluation.unfamiliar_images = 0
    return config


def build_main_grid():
    runs = product({"model.name": MODELS, "loss.name": LOSSES, "seed": [0]})
    return {
        name: run | {"model.pretrained": bool(ARCHITECTURES[run["model.name"]].repository)}
        for name, run in runs.items()
    }


def get_sweep():
    runs = build_main_grid()
    # At the default rate of this grid it barely learns: validation AUROC was 0.56 to 0.65.
    for loss in LOSSES:
        runs[f"wide_resnet50_{loss}_seed0"]["train.learning_rate"] = 2e-4
    runs |= product({"model.name": ["resnet18"], "loss.name": ["bce", "tree_bce"], "seed": [1, 2]})
    tree_run = runs["resnet18_tree_bce_seed0"]
    for seed in range(3):
        on_marginals = {"loss.tree_on_marginals": True, "seed": seed}
        runs[f"resnet18_tree_bce_on_marginals_seed{seed}"] = tree_run | on_marginals
    return runs | {"resnet18_tree_bce_with_severity": tree_run | {"loss.severity_weight": 1.0}}

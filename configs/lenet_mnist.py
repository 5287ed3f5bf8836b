"""LeNet-5 on MNIST, which is downloaded once unless `data.dir` contains it.

    python -m sevjax.main --config=configs/lenet_mnist.py

Expect a test accuracy of 0.9925, after about a minute of training on a CPU.
Add --config.evaluation.foreign_dir=DIR with notMNIST's IDX file for out-of-distribution detection.
Results: docs/methods/paper_reproduction.md.
"""

from sevjax.config import default_config


def get_config():
    config = default_config()
    config.data.name = "mnist"
    config.data.image_size = 28
    config.model.name = "lenet5"
    config.model.pretrained = False
    config.train.epochs = 8
    config.train.batch_size = 128
    config.train.learning_rate = 3e-3
    config.evaluation.unfamiliar_images = 2000
    return config

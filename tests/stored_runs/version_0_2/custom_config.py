"""The config of the stored custom-module runs, which hold checksums of this code. Never edit it."""

from flax import linen as nn

from sevjax.config import default_config

SLOPE = 0.1


def activate(x):
    return nn.leaky_relu(x, SLOPE)


class Backbone(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, x, train):
        return activate(nn.BatchNorm(not train, momentum=0.5)(nn.Conv(self.width, (3, 3), 2)(x)))


def get_config():
    config = default_config()
    config.data.update(name="table", dir="labels.csv", image_size=8, hierarchy="chestxray14")
    config.model.update(name="custom", pretrained=False, module=Backbone())
    config.train.update(epochs=2, batch_size=8, learning_rate=0.05, precision="float32")
    config.inference.update(method="mean_field", samples=4)
    config.evaluation.unfamiliar_images = 0
    return config

"""The PyTorch and bayesian-torch workloads of `speed.py`, each with its fastest settings.

They use channels-last, fused Adam and a batch that is already on the device. On a GPU they add
bfloat16 autocast, cuDNN's benchmark mode and, under `torch.compile`, CUDA graphs. On a CPU, a short
eager trial selects autocast or float32.
"""

import functools
import time

import timm
import torch
import torchvision
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss
from torch import nn
from worker import serve_workloads

TIMM_NAMES = {
    "wide_resnet50": "wide_resnet50_2",
    "mobilenet_v2": "mobilenetv2_100",
    "vit_small": "vit_small_patch16_224",
}
LABEL_COUNT, WARM_UP_STEPS, TRIAL_STEPS = 10, 3, 2
LAYOUT = {"memory_format": torch.channels_last}


def build_model(name, device, estimator):
    if name == "shufflenet_v2":
        model = torchvision.models.shufflenet_v2_x1_0(num_classes=LABEL_COUNT)
        model.conv1[0] = nn.Conv2d(1, 24, 3, 2, 1, bias=False)
    else:
        model = timm.create_model(TIMM_NAMES.get(name, name), in_chans=1, num_classes=LABEL_COUNT)
    if estimator:
        prior = {"prior_mu": 0.0, "prior_sigma": 0.2}
        initialization = {"posterior_mu_init": 0.0, "posterior_rho_init": -4.6}
        dnn_to_bnn(
            model,
            prior | initialization | {"type": estimator, "moped_enable": True, "moped_delta": 0.1},
        )
    torch.backends.cudnn.benchmark = True
    model = model.to(device, **LAYOUT)
    # The noise buffers fill several times faster when they are contiguous.
    for buffer in model.buffers():
        buffer.data = buffer.data.contiguous()
    return model


def warm_up(measure_rate, count, network, device, compiled, precision):
    """Warms up `measure_rate(count, autocast)` in `precision`, or the faster one if "auto"."""

    def measure_warm_rate(name):
        measure_rate(1, name == "bfloat16")
        return measure_rate(TRIAL_STEPS, name == "bfloat16")

    if precision == "auto":
        precision = (
            "bfloat16" if device == "cuda" else max(["float32", "bfloat16"], key=measure_warm_rate)
        )
    if compiled:
        network.compile(mode="reduce-overhead" if device == "cuda" else None)
    measure_rate(WARM_UP_STEPS, precision == "bfloat16")
    measure = functools.partial(measure_rate, count, precision == "bfloat16")
    measure.precision = precision
    return measure


def prepare_training(
    model, size, batch, steps, device, estimator="", compiled=False, precision="auto"
):
    network = build_model(model, device, estimator)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=True)
    images = torch.randn(batch, 1, size, size).to(device, **LAYOUT)
    targets = torch.rand(batch, LABEL_COUNT, device=device).round()

    def measure_training(count, autocast):
        start_time = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = nn.functional.binary_cross_entropy_with_logits(network(images), targets)
            if estimator:
                loss = loss + 1e-5 * get_kl_loss(network)
            loss.backward()
            optimizer.step()
        loss.item()
        return batch * count / (time.perf_counter() - start_time)

    return warm_up(measure_training, steps, network, device, compiled, precision)


def prepare_sampling(model, size, batch, samples, device, compiled=False):
    network = build_model(model, device, "Reparameterization").eval()
    images = torch.randn(batch, 1, size, size).to(device, **LAYOUT)

    @torch.inference_mode()
    def measure_prediction(passes, autocast):
        start_time = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            torch.stack([network(images).sigmoid() for _ in range(passes)]).mean(0).cpu()
        return batch / (time.perf_counter() - start_time)

    return warm_up(measure_prediction, samples, network, device, compiled, "auto")


if __name__ == "__main__":
    serve_workloads(prepare_training, prepare_sampling)

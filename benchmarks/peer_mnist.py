"""bayesian-torch's LeNet-5 on MNIST, as a whole program. Prints its test accuracy last.

python benchmarks/peer_mnist.py DIR EPOCHS BATCH RATE float32|bfloat16
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss
from torch import nn

BETA, SAMPLES = 0.1, 2


def read_split(data_directory, split_name):
    images, labels = (
        np.frombuffer(
            gzip.decompress(Path(data_directory, f"{split_name}-{kind}-ubyte.gz").read_bytes()),
            "u1",
        )
        for kind in ("images-idx3", "labels-idx1")
    )
    pixels = torch.tensor(images[16:]).reshape(-1, 1, 28, 28) / 127.5 - 1
    return pixels, torch.tensor(labels[8:]).long()


def main(data_directory, epochs, batch_size, learning_rate, precision):
    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = (
        read_split(data_directory, "train"),
        read_split(data_directory, "t10k"),
    )
    network = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(784, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    prior = {"prior_mu": 0.0, "prior_sigma": 0.2, "type": "Reparameterization"}
    initialization = {"posterior_mu_init": 0.0, "posterior_rho_init": -4.6}
    dnn_to_bnn(network, prior | initialization | {"moped_enable": True, "moped_delta": 0.1})
    network.to(memory_format=torch.channels_last)
    for buffer in network.buffers():
        buffer.data = buffer.data.contiguous()
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    steps = epochs * -(-len(images) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, steps)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16")
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(batch_size):
            optimizer.zero_grad()
            with autocast:
                loss = nn.functional.cross_entropy(network(images[rows]), labels[rows])
            (loss + BETA * get_kl_loss(network) / batch_size).backward()
            optimizer.step()
            schedule.step()
    with torch.inference_mode(), autocast:
        batches = test_images.split(500)
        mean = torch.cat(
            [sum(network(test_batch).softmax(-1) for _ in range(SAMPLES)) for test_batch in batches]
        )
    print((mean.argmax(-1) == test_labels).double().mean().item())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), sys.argv[5])

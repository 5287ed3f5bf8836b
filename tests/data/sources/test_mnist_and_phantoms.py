import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from sevjax.data.images.idx import read_idx_images
from sevjax.data.sources import chestmnist, mnist
from sevjax.errors import InputError


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` on loopback, and records the requested paths in `.requests`."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["User-Agent"].startswith("python-requests"):  # As Zenodo does.
                return self.send_error(403)
            return super().do_GET()

        def log_message(self, *_):
            requests.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SEVJAX_CACHE", str(tmp_path / "cache"))
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests, server.url = requests, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(mnist, "URL", f"{server.url}/mnist/")
        monkeypatch.setattr(chestmnist, "URL", server.url + "/chestmnist/{name}?download=1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_mnist_is_downloaded_once(
    server, write_source, load_source, source_contents, monkeypatch, capsys
):
    for path in write_source("mnist").iterdir():
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        monkeypatch.setitem(mnist.SHA256, path.name.removesuffix("-ubyte.gz"), digest)
    data = load_source("mnist")
    assert "100%" in capsys.readouterr().err
    assert load_source("mnist").fingerprint == data.fingerprint
    assert len(server.requests) == 4
    assert source_contents.rows(data.test).tolist() == list(range(32, 40))
    np.testing.assert_array_equal(
        data.train.targets.argmax(1), source_contents.rows(data.train) % 10
    )


def test_chestmnist_downloads_smallest_sufficient_archive(
    server, write_source, load_source, monkeypatch
):
    path = write_source("chestmnist", size=64) / "chestmnist_64.npz"
    archive = (path.name, hashlib.md5(path.read_bytes()).hexdigest())
    monkeypatch.setitem(chestmnist.ARCHIVES, 64, archive)
    assert load_source("chestmnist", image_size=48).test.get_images([0]).shape == (1, 48, 48, 1)
    assert server.requests == ["/chestmnist/chestmnist_64.npz?download=1"]


def test_failed_download_leaves_no_file(server, write_source, load_source, tmp_path):
    with pytest.raises(InputError, match=r"404.*data\.dir"):
        load_source("mnist")
    write_source("mnist")
    with pytest.raises(InputError, match="checksum is wrong"):
        load_source("mnist")
    assert not list((tmp_path / "cache" / "downloads").iterdir())


@pytest.mark.parametrize("size", [28, 64, 128, 224])
def test_chestmnist_loads_at_each_size(write_source, load_source, source_contents, size):
    data = load_source("chestmnist", write_source("chestmnist", size=size))
    assert source_contents.rows(data.validation).tolist() == list(range(24, 32))
    for split in data.splits.values():
        np.testing.assert_array_equal(
            split.targets, source_contents.targets[source_contents.rows(split)] == 1
        )


def test_chestmnist_rejects_pickles_and_resplitting(write_source, load_source):
    root = write_source("chestmnist")
    with pytest.raises(InputError, match="has no patient ids"):
        load_source("chestmnist", root, split="random")
    np.savez(root / "chestmnist.npz", train_labels=np.array([{}], object))
    with pytest.raises(InputError, match=r"chestmnist\.npz is not a ChestMNIST file"):
        load_source("chestmnist", root)


def test_mnist_reads_uncompressed_and_rejects_truncated_files(write_source, load_source):
    root = write_source("mnist")
    expected = load_source("mnist", root).train.get_images(slice(None))
    for path in list(root.iterdir()):
        (root / path.stem.replace("-idx", ".idx")).write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    np.testing.assert_array_equal(
        load_source("mnist", root).train.get_images(slice(None)), expected
    )
    path = root / "t10k-images.idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"t10k-images\.idx3-ubyte is not a valid IDX file"):
        load_source("mnist", root)


def test_read_idx_images_matches_training_decoding(write_source, load_source):
    root = write_source("mnist")
    expected = load_source("mnist", root, 32).test.get_images(slice(None))
    np.testing.assert_array_equal(read_idx_images(root, 32), expected)
    assert read_idx_images(root / "train-images-idx3-ubyte.gz", 8, 3, 5).shape == (5, 8, 8, 3)


def test_real_notmnist_matches_raw_bytes(real_data):
    images = read_idx_images(real_data / "notmnist", 28)
    raw = gzip.decompress((real_data / "notmnist" / "t10k-images-idx3-ubyte.gz").read_bytes())
    assert images.tobytes() == raw[16:]


def test_phantoms_are_learnable_but_not_separable(load_source):
    data = load_source("phantoms")
    train, test = (
        split.get_images(slice(None)).reshape(len(split), -1) / 255
        for split in (data.train, data.test)
    )
    for label in ("Cardiomegaly", "Edema"):
        column = data.labels.index(label)
        model = LogisticRegression(max_iter=1000).fit(train, data.train.targets[:, column])
        assert 0.85 < roc_auc_score(data.test.targets[:, column], model.decision_function(test)) < 1


def test_phantoms_are_marked_synthetic_and_reject_data_dir(load_source, tmp_path):
    data = load_source("phantoms", image_size=50, max_images=4)
    assert data.train.get_images([0]).shape == (1, 50, 50, 1)
    assert data.synthetic
    assert "synthetic" in data.notice
    assert "--config.data.dir=" in data.notice
    with pytest.raises(InputError, match="generates its images"):
        load_source("phantoms", tmp_path)

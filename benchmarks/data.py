"""Times the data pipeline and writes results/data.json.

    python benchmarks/data.py [--xrays DIR_OF_1024_PX_PNGS]

Requires Linux, to measure memory, and 1.5 GB of temporary disk space.
"""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageChops
from timing import describe_machine

from sevjax.core.parallel import count_usable_cores
from sevjax.data.dataset import load_dataset
from sevjax.data.decoding import Split
from sevjax.data.options import DataOptions
from sevjax.data.sources import chexpert
from sevjax.data.splits import assign_splits
from sevjax.files.storage import write_json

ROWS, FRONTAL_ROWS, PATIENTS = 223_414, 191_027, 64_540
IMAGE_SIZE, REPEATS, CACHE_REPEATS, PNG_COUNT = 224, 3, 7, 192
SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_table(directory: Path) -> dict[str, Any]:
    """Times parsing and splitting a synthetic table of CheXpert's size."""
    rng = np.random.default_rng(0)
    patients = np.sort(np.r_[np.arange(PATIENTS), rng.integers(PATIENTS, size=ROWS - PATIENTS)])
    views = np.where(rng.permutation(ROWS) < FRONTAL_ROWS, "Frontal", "Lateral")
    paths = [
        f"CheXpert-v1.0-small/train/patient{patient:05d}/study{row}/view1_{view.lower()}.jpg"
        for row, (patient, view) in enumerate(zip(patients, views, strict=True))
    ]
    table = {"Path": paths, "Sex": "Female", "Age": rng.integers(18, 90, ROWS)}
    table |= {"Frontal/Lateral": views, "AP/PA": np.where(views == "Frontal", "AP", "")}
    for label in chexpert.LABELS:
        table[label] = rng.choice(["1.0", "0.0", "-1.0", ""], ROWS, p=[0.15, 0.1, 0.05, 0.7])
    for patient in range(PATIENTS):
        (directory / "train" / f"patient{patient:05d}").mkdir(parents=True)
    pd.DataFrame(table).to_csv(directory / "train.csv", index=False)
    options, sizes = DataOptions("chexpert", str(directory), split="paper"), {}

    def parse_and_split() -> None:
        records = chexpert.read(options)
        rows = assign_splits(records.table, records.targets, options, "")
        sizes.update({name: len(split) for name, split in rows.items()})

    runs = [measure_seconds(parse_and_split) for _ in range(REPEATS)]
    return {"rows": ROWS, "seconds": statistics.median(runs), "runs": runs, "paper_split": sizes}


def write_image_variants(originals: list[Path], directory: Path, count: int) -> DataOptions:
    """Writes a `table` dataset of `count` images, shaded randomly so that none are duplicates."""
    directory.mkdir()
    names, rng = [], np.random.default_rng(0)
    for row, original in zip(range(count), itertools.cycle(originals)):
        names.append(f"{row}{original.suffix}")
        shades = Image.fromarray(rng.integers(64, size=(4, 4), dtype=np.uint8))
        with Image.open(original) as image:
            shading = shades.resize(image.size, Image.Resampling.NEAREST).convert(image.mode)
            ImageChops.difference(image, shading).save(directory / names[-1])
    pd.DataFrame({"path": names, "label": np.arange(count) % 2}).to_csv(
        directory / "labels.csv", index=False
    )
    return DataOptions("table", str(directory), IMAGE_SIZE, channels=1)


def decode_with_pillow(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(
            image.convert("L").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
        )


def time_cache(originals: list[Path], directory: Path) -> dict[str, Any]:
    """Times an uncached `load_dataset`, alternating with Pillow in warm threads and processes."""
    options = write_image_variants(originals, directory, PNG_COUNT)
    paths = sorted(directory.glob("*.png"))
    runs: dict[str, list[float]] = {"sevjax": [], "pillow_threads": [], "pillow_processes": []}
    with (
        concurrent.futures.ThreadPoolExecutor(count_usable_cores()) as threads,
        concurrent.futures.ProcessPoolExecutor(count_usable_cores(), SPAWN_CONTEXT) as processes,
    ):
        list(processes.map(decode_with_pillow, paths[:64]))
        for _ in range(CACHE_REPEATS):
            shutil.rmtree(os.environ["SEVJAX_CACHE"], ignore_errors=True)
            for name, function in (
                ("sevjax", lambda: load_dataset(options)),
                ("pillow_threads", lambda: list(threads.map(decode_with_pillow, paths))),
                (
                    "pillow_processes",
                    lambda: list(processes.map(decode_with_pillow, paths, chunksize=8)),
                ),
            ):
                runs[name].append(PNG_COUNT / measure_seconds(function))
    rates = {name: statistics.median(values) for name, values in runs.items()}
    # Ratios are taken within a round, because background load affects adjacent runs equally.
    sevjax_rates = np.array(runs["sevjax"])
    ratio = min(float(np.median(sevjax_rates / runs[name])) for name in runs if name != "sevjax")
    return {"images": PNG_COUNT, "images_per_second": rates, "ratio": ratio, "runs": runs}


def measure_throughput(split: Split, batch_size: int, image_count: int) -> float:
    """Returns the images per second from the image cache to a copy in device memory."""
    import jax

    from sevjax.data.batches import iterate_training_batches

    batches = iterate_training_batches(split, batch_size, seed=0, start_step=0)

    def transfer_batches(steps: int) -> None:
        for batch in itertools.islice(batches, steps):
            jax.block_until_ready(jax.device_put(batch, may_alias=False))

    transfer_batches(8)
    steps = image_count // batch_size
    return steps * batch_size / measure_seconds(lambda: transfer_batches(steps))


def measure_peak_memory(options: DataOptions) -> float:
    """Returns the peak anonymous memory while building the cache and loading 12,000 images."""
    peak, done = 0, threading.Event()

    def poll_memory() -> None:
        nonlocal peak
        while not done.wait(0.005):
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        polling = executor.submit(poll_memory)
        try:
            split = load_dataset(options).train
            measure_throughput(split, 64, 12_000)
        finally:
            done.set()
        polling.result()
    return peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xrays", type=Path, help="real 1024 px PNGs; by default, phantoms")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results/data.json")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_path:
        temporary_directory = Path(temporary_path)
        os.environ["SEVJAX_CACHE"] = str(temporary_directory / "cache")
        if arguments.xrays:
            originals = sorted(arguments.xrays.glob("*.png"))
        else:
            phantoms = load_dataset(DataOptions("phantoms", image_size=1024, max_images=12)).train
            originals = [temporary_directory / f"{row}.png" for row in range(len(phantoms))]
            for path, image in zip(originals, phantoms.get_images(slice(None)), strict=True):
                Image.fromarray(image[..., 0]).save(path)
        results = {
            "format": 1,
            "images": "NIH ChestX-ray14 PNGs" if arguments.xrays else "phantoms",
            "table": time_table(temporary_directory / "chexpert"),
            "cache": time_cache(originals, temporary_directory / "pngs"),
            "peak_private_megabytes": {},
        }
        Image.fromarray(decode_with_pillow(originals[0])).save(temporary_directory / "small.jpg")
        for count in (1_500, 15_000):
            options = write_image_variants(
                [temporary_directory / "small.jpg"], temporary_directory / f"jpegs_{count}", count
            )
            with concurrent.futures.ProcessPoolExecutor(1, SPAWN_CONTEXT) as executor:
                peak = executor.submit(measure_peak_memory, options).result()
            results["peak_private_megabytes"][count] = peak
        split = load_dataset(options).train
        results["images_per_second_by_batch_size"] = {
            size: statistics.median(measure_throughput(split, size, 30_000) for _ in range(REPEATS))
            for size in (32, 64, 256)
        }
    import jax

    results["environment"] = describe_machine("jax", "grain", "pillow", "pandas") | {
        "load_average": round(os.getloadavg()[0], 1),
        "device": jax.devices()[0].device_kind,
    }
    write_json(arguments.out, results)
    print(arguments.out.read_text())


if __name__ == "__main__":
    main()

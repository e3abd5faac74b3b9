"""Measure batch inference from JPEG files to Parquet, against the encoder alone and a standard Ray Data pipeline.

Usage: python benchmarks/pool_pass.py SET [--images N] [--megapixels 12] [--workers 4 8 12] [--baseline-actors 1 2]

SET has train/. All run the same encoder in the same precision, on the GPU if there is one, and on one Ray whose
start is not counted. The steady-state rate excludes the first quarter of the images; the total time runs from
listing the files to the last Parquet file, and includes actor start-up. Where the encoder is the slowest stage, as on
a CPU, the standard pipeline decodes far ahead of it and its steady-state rate excludes that work: compare totals there.
"""

import argparse
import math
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from measuring import Row, print_rows
from PIL import Image

from gramsld_ray.config.settings import Settings
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.pretrained import PretrainedWeights, fetch_pretrained
from gramsld_ray.engine.connection import WORKER_ENVIRONMENT
from gramsld_ray.engine.executor import InferenceJob, Requirements
from gramsld_ray.engine.local.embedded import start_embedded_ray
from gramsld_ray.engine.ray_executor import RayExecutor
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.tasks.embedding import ComputeEmbeddings
from gramsld_ray.method.input_size import DEFAULT_INPUT_SIZE
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import Step

INPUT_HW = (252, 336)


class Timing(NamedTuple):
    rate: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.rate:.{0 if self.rate > 100 else 2}f} images/s, {self.seconds:.1f} s total"

    def format_speed_up(self, other: "Timing") -> str:
        return f"{self.rate / other.rate:.2f}× steady, {other.seconds / self.seconds:.2f}× total"


def write_pool(source: Path, directory: Path, count: int, megapixels: float | None) -> None:
    """Write `count` copies or hard links. Upscaled images get sensor noise, for a realistic decoding cost."""
    originals = sorted(source.glob("*.jpg"))[: min(count, 8) if megapixels else count]
    directory.mkdir()
    for index in range(count):
        file = directory / f"{index:07}.jpg"
        if index >= len(originals):
            file.hardlink_to(directory / f"{index % len(originals):07}.jpg")
        elif megapixels:
            height = round(math.sqrt(megapixels * 1e6 * 3 / 4))
            large = np.asarray(Image.open(originals[index]).convert("RGB").resize((height * 4 // 3, height)))
            noise = np.random.default_rng(index).integers(-6, 7, (*large.shape[:2], 1), np.int16)
            Image.fromarray((large + noise).clip(0, 255).astype(np.uint8)).save(file, quality=90)
        else:
            shutil.copyfile(originals[index], file)


def measure_encoder_rate(weights: PretrainedWeights, batch: int, seconds: float) -> float:
    import torch

    from gramsld_ray.detectors.encoder import Encoder
    from gramsld_ray.detectors.hardware import get_device

    torch.set_num_threads(1)
    encoder = Encoder(weights, DEFAULT_INPUT_SIZE)
    pixels = torch.randint(256, (batch, *INPUT_HW, 3), dtype=torch.uint8, device=get_device())
    encoder(pixels)[1].cpu()
    start, image_count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        embeddings = encoder(pixels)[1]
        image_count += batch
    embeddings.cpu()
    return image_count / (time.perf_counter() - start)


def run_gramsld_pipeline(
    images: Path, out: Path, weights: PretrainedWeights, cache_gb: float, workers: int | None
) -> None:
    run = Location.parse(out)
    store = FeatureStore(Location.parse(images), weights, DEFAULT_INPUT_SIZE, run / "cache")
    samples = [Sample(*file) for file in list_images(store.images)]
    with RayExecutor(run, Reporter(quiet=True)) as executor:
        cached = store.reserve_slots(samples, cache_gb)
        job = InferenceJob("Embedding", Step(run / "parts"), ComputeEmbeddings(store), samples, cached)
        executor.run_inference(job, Requirements(pool_workers=workers))


def run_baseline_pipeline(
    images: Path, out: Path, weights: PretrainedWeights, actors: int, gpus: int, batch: int
) -> None:
    """Follow Ray's batch inference guide, but pass uint8 between the stages, which is faster than floats."""
    import ray.data

    def transform(row: dict) -> dict:
        import torch
        from torchvision.transforms.v2.functional import resize

        planes = resize(torch.tensor(row["image"]).permute(2, 0, 1), list(INPUT_HW))
        return {"path": row["path"], "image": planes.permute(1, 2, 0).contiguous().numpy()}

    class Network:
        def __init__(self) -> None:
            import torch

            from gramsld_ray.detectors.encoder import Encoder

            torch.set_num_threads(1)
            self.encoder = Encoder(weights, DEFAULT_INPUT_SIZE)

        def __call__(self, rows: dict) -> dict:
            with warnings.catch_warnings(action="ignore"):  # Torch warns of Ray's read-only arrays.
                _, embeddings = self.encoder(rows["image"])
            descriptors = embeddings.float().cpu().numpy()
            return {"path": rows["path"], "descriptor": descriptors, "time": np.full(len(descriptors), time.time())}

    ray.data.DataContext.get_current().enable_progress_bars = False
    # Actors that reserved every core would leave none for reading, and Ray would wait for ever.
    resources = {"num_gpus": math.floor(100 * gpus / actors) / 100} if gpus else {"num_cpus": 0}
    with RayExecutor(Location.parse(out), Reporter(quiet=True)) as executor:
        executor.plan_nodes(Requirements())  # From here on, Ray's messages go to the log.
        pool = ray.data.read_images(str(images), mode="RGB", include_paths=True).map(transform)
        pool = pool.map_batches(Network, batch_size=batch, compute=ray.data.ActorPoolStrategy(size=actors), **resources)
        pool.write_parquet(str(out / "parts"))


def read_completion_times(file: Path) -> np.ndarray:
    """Return each row's completion time. Ray may delay the baseline's writes, so its rows have a `time` column."""
    if "time" in pq.read_schema(file).names:
        return pq.read_table(file, columns=["time"])["time"].to_numpy()
    return np.full(pq.read_metadata(file).num_rows, file.stat().st_mtime)


def time_pipeline(title: str, work: Callable[..., None], images: Path, count: int, *arguments: object) -> Timing:
    with tempfile.TemporaryDirectory(dir=images.parent) as out:
        start = time.time()
        work(images, Path(out), *arguments)
        seconds = time.time() - start
        finished = np.concatenate([read_completion_times(file) for file in Path(out).glob("parts/*.parquet")])
    times, sizes = np.unique(finished - start, return_counts=True)
    image_count = sizes.cumsum()
    if image_count[-1] != count:
        raise RuntimeError(f"{title} wrote {image_count[-1]:.0f} rows for {count} images.")
    steady = image_count >= count / 4
    timing = Timing(1 / np.polyfit(image_count[steady], times[steady], 1)[0], seconds)
    print(f"{title}: {timing}, the first rows after {times[0]:.1f} s", file=sys.stderr, flush=True)
    return timing


def measure_rows(
    dataset: Path,
    images: int | None = None,
    megapixels: float | None = None,
    workers: Sequence[int] = (),
    baseline_actors: Sequence[int] = (),
) -> list[Row]:
    """Measure the default worker count and each of `workers`, against the fastest of `baseline_actors`."""
    with tempfile.TemporaryDirectory() as scratch, start_embedded_ray(WORKER_ENVIRONMENT):
        import ray

        cores, gpus = (int(ray.cluster_resources().get(kind, 0)) for kind in ("CPU", "GPU"))
        count = images or ((1500 if megapixels else 24_000) * gpus or 96 * cores)
        pool, batch, defaults = Path(scratch, "pool"), 128 if gpus else 8, Settings()
        write_pool(dataset / "train", pool, count, megapixels)
        weights = fetch_pretrained(defaults.backbone, Location.parse(scratch) / "weights")
        # A process for each core is faster than threads.
        task = ray.remote(num_gpus=min(gpus, 1), max_calls=1)(measure_encoder_rate)
        encoder_rate = sum(ray.get([task.remote(weights, batch, 1 if gpus else 8) for _ in range(gpus or cores)]))
        print(
            f"{count} images, {cores} cores, {gpus} GPUs; encoder: {encoder_rate:.2f} images/s",
            file=sys.stderr,
            flush=True,
        )
        passes = {
            name: time_pipeline(name, run_gramsld_pipeline, pool, count, weights, cache_gb, worker_count)
            for name, cache_gb, worker_count in [
                ("no cache", 0, None),
                ("filling the cache", defaults.cache_gb, None),
                *((f"no cache, {worker_count} workers", 0, worker_count) for worker_count in workers),
            ]
        }
        baseline = max(
            time_pipeline(
                f"baseline, {actors} actors", run_baseline_pipeline, pool, count, weights, actors, gpus, batch
            )
            for actors in baseline_actors or [2 * gpus or cores]
        )
    title = f"Pool pass, {count:,} {f'images of {megapixels:g} megapixels' if megapixels else 'images'}"
    table: list[Row] = []
    for name, timing in passes.items():
        table += [
            (
                f"{title}, {name}",
                str(timing),
                f"Encoder alone: {encoder_rate:.2f} images/s",
                f"{timing.rate / encoder_rate:.0%}",
            ),
            (f"{title}, {name}", str(timing), f"Standard pipeline: {baseline}", timing.format_speed_up(baseline)),
        ]
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, metavar="SET")
    parser.add_argument("--images", type=int, help="by default, enough for a steady rate")
    parser.add_argument("--megapixels", type=float, help="enlarge the images")
    parser.add_argument("--workers", type=int, nargs="+", default=(), help="other values of pool_workers to try")
    parser.add_argument("--baseline-actors", type=int, nargs="+", default=(), help="the fastest is reported")
    print_rows(measure_rows(**vars(parser.parse_args())))

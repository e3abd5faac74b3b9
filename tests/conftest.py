import json
import shutil
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from filelock import FileLock
from hypothesis import settings

import gramsld_ray
from benchmarks.without_ray import InProcessExecutor
from gramsld_ray.config.settings import Settings
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.synthetic import generate_dataset
from gramsld_ray.detectors.pretrained import fetch_pretrained
from gramsld_ray.engine.connection import WORKER_ENVIRONMENT
from gramsld_ray.engine.local.embedded import start_embedded_ray

# Two test processes share two cores.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# The default detector and refiner, with a small input size and a short schedule.
QUICK_SETTINGS = {
    **{"input_size": 150, "views": 24, "steps": 80, "round_steps": 8, "max_rounds": 1, "refiner_steps": 20, "folds": 0},
    **{"delta_acc": 0.35, "rho": 0.3, "rho_co": 0.25, "rare_class_quota": 0, "keep_best": False, "train_workers": 1},
}

# These files run first, in this order, so that the short ones balance the test processes at the end.
# The first needs no shared run, so its process does not wait while the second creates one.
SLOWEST_FILES = [
    "cluster/test_jobs.py",
    "api/test_labelling.py",
    "cli/test_commands.py",
    "test_format_1.py",
    "api/test_families.py",
    "pipeline/tuning/test_threshold_search.py",
    "api/test_review.py",
    "cluster/test_gcs_job.py",
]


def pytest_collection_modifyitems(items):
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@dataclass(frozen=True)
class SyntheticDataset:
    """48 training images, of which `labels` annotates the first 16, and 16 test images."""

    root: Path

    @property
    def images(self):
        return self.root / "train"

    @property
    def labels(self):
        return self.root / "human.json"

    def label(self, run, **overrides):
        return gramsld_ray.label(self.images, run, self.labels, settings=QUICK_SETTINGS | overrides, quiet=True)

    def build_arguments(self, run, **overrides):
        pairs = [f"--set={name}={value}" for name, value in (QUICK_SETTINGS | overrides).items()]
        return ["label", str(self.images), "--run", str(run), "--labels", str(self.labels), *pairs]

    def copy(self, directory):
        return SyntheticDataset(shutil.copytree(self.root, directory))


@pytest.fixture(scope="session")
def create_once(tmp_path_factory, worker_id):
    """`create_once(name, create)` returns a directory, which `create(directory)` fills once for all test processes."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory if worker_id == "master" else base_directory.parent

    def get_directory(name, create):
        directory, marker = shared_directory / name, shared_directory / f"{name}.done"
        with FileLock(shared_directory / f"{name}.lock"):
            if not marker.exists():
                directory.mkdir(exist_ok=True)
                create(directory)
                marker.touch()
        return directory

    return get_directory


@pytest.fixture(scope="session")
def synthetic_dataset(create_once):
    def create(directory):
        generate_dataset(directory, train=48, test=16, seed=0)
        coco = json.loads((directory / "train.json").read_text())
        coco["images"] = coco["images"][:16]
        coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] <= 16]
        SyntheticDataset(directory).labels.write_text(json.dumps(coco))

    return SyntheticDataset(create_once("dataset", create))


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """The default backbone and refiner backbone, downloaded if they are not cached."""
    store, defaults = Location.parse(tmp_path_factory.mktemp("weights")), Settings()
    return fetch_pretrained(defaults.backbone, store), fetch_pretrained(defaults.refiner_backbone, store)


@pytest.fixture(scope="session")
def minimal_settings(tmp_path_factory):
    """A tiny random backbone and a few steps, for tests that do not depend on accuracy."""
    directory = tmp_path_factory.mktemp("backbone")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        safetensors.torch.save_model(timm.create_model("test_vit"), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"architecture": "test_vit"}))
    return {"backbone": str(directory), "views": 4, "steps": 8, "round_steps": 4, "refine": False}


def restore_format_1(root, backbone):
    """Copy the run that 15c0515 stored to `root`, and restore its absolute paths and its backbone file."""
    shutil.copytree(Path(__file__).parent / "format_1", root, dirs_exist_ok=True)
    for name in ("summary.json", "package/README.txt", "steps/images.json"):
        file = root / "run" / name
        file.write_text(file.read_text().replace("@ROOT@", str(root)))
    shutil.copy(backbone.file.path, root / "run/model")
    return root


@pytest.fixture
def format_1(tmp_path, weights):
    """A writable copy of tests/format_1."""
    yield restore_format_1(tmp_path / "format_1", weights[0])
    shutil.rmtree(tmp_path / "format_1")


@pytest.fixture(scope="session")
def format_1_root(create_once, weights):
    """A shared copy of tests/format_1, which tests must not modify."""
    return create_once("format_1_root", lambda directory: restore_format_1(directory, weights[0]))


@pytest.fixture(scope="session")
def format_1_onnx(create_once, format_1_root):
    """The format 1 model as an ONNX file. It is shared because an export takes about a minute."""

    def create(directory):
        gramsld_ray.export(format_1_root / "run", "onnx", directory / "model.onnx", quiet=True)

    return create_once("format_1_onnx", create) / "model.onnx"


@pytest.fixture(scope="session")
def ray_started(weights):
    with start_embedded_ray(WORKER_ENVIRONMENT):
        yield


@contextmanager
def use_in_process_executor():
    def create_executor(directory, reporter, address):
        return nullcontext(InProcessExecutor(reporter))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gramsld_ray.api.labelling.RayExecutor", create_executor)
        patch.setattr("gramsld_ray.api.evaluation.RayExecutor", create_executor)
        yield


@pytest.fixture
def in_process():
    """Run the real tasks without Ray, whose fixed cost is most of a small run. For tests of the method alone."""
    with use_in_process_executor():
        yield


@pytest.fixture(scope="session")
def finished_run(synthetic_dataset, ray_started, create_once):
    """The shared run of `label` with QUICK_SETTINGS, which tests must not modify."""
    return create_once("finished", synthetic_dataset.label)


@pytest.fixture(scope="session")
def finished_unrefined_run(synthetic_dataset, finished_run, create_once):
    """`finished_run`, labelled again with `refine=False`."""

    def create(directory):
        with use_in_process_executor():
            synthetic_dataset.label(shutil.copytree(finished_run, directory, dirs_exist_ok=True), refine=False)

    return create_once("finished_unrefined", create)


@pytest.fixture
def run(finished_run, tmp_path):
    """A writable copy of `finished_run`, whose steps a test can reuse."""
    yield shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(tmp_path / "run")


@pytest.fixture
def unrefined_run(finished_unrefined_run, in_process, tmp_path):
    """A writable copy of `finished_unrefined_run`, for tests that retrain and do not depend on the refiner."""
    yield shutil.copytree(finished_unrefined_run, tmp_path / "unrefined_run")
    shutil.rmtree(tmp_path / "unrefined_run")

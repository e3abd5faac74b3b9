"""The inputs of a command, and the steps that depend on no labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from gramsld_ray.config.families import FAMILIES
from gramsld_ray.config.model_config import DEFAULT_CONFIG, ModelConfig
from gramsld_ray.config.settings import Settings
from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.listing import ImageFile
from gramsld_ray.data.messages import format_names
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.source_digest import compute_source_digest
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.pretrained import PretrainedWeights, fetch_pretrained
from gramsld_ray.engine.executor import Executor, InferenceJob, Requirements
from gramsld_ray.errors import GramsldError
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.tasks.base import InferenceTask
from gramsld_ray.inference.tasks.embedding import ComputeAppearance, ComputeEmbeddings
from gramsld_ray.method.input_size import DEFAULT_INPUT_SIZE, choose_input_size
from gramsld_ray.pipeline.inference_jobs import run_inference_job
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory, Step
from gramsld_ray.runs.step_rows import ReadableRows, StoredVectors

if TYPE_CHECKING:
    from gramsld_ray.detectors.base import DetectorConfig


@dataclass(frozen=True)
class PoolEmbeddings:
    """One descriptor per readable image of the pool."""

    samples: list[Sample]
    """The readable images."""
    rows: ReadableRows
    """Aligned with `samples`."""

    @property
    def descriptors(self) -> StoredVectors:
        return StoredVectors(self.rows, "descriptor")


@dataclass
class RunContext:
    """Picklable, so that it can be sent to a Tune trial. Methods that compute take an `Executor`."""

    run: RunDirectory
    images: Location
    files: Sequence[ImageFile]
    settings: Settings
    input_size: int
    backbone: PretrainedWeights
    config: ModelConfig = DEFAULT_CONFIG
    _cached: set[Sample] = field(default_factory=set)

    @classmethod
    def create(
        cls, run: RunDirectory, images: Location, files: Sequence[ImageFile], settings: Settings, labels: Labels
    ) -> "RunContext":
        size = settings.input_size or choose_input_size(labels.images.values())
        return cls(run, images, files, settings, size, fetch_pretrained(settings.backbone, run.weights))

    @property
    def requirements(self) -> Requirements:
        inputs = [*(self.images / file.name for file in self.files[:1]), self.backbone.file]
        return Requirements(inputs, self.settings.gpus, self.settings.pool_workers, self.settings.train_workers)

    @cached_property
    def samples(self) -> list[Sample]:
        return [Sample(*file) for file in self.files]

    @cached_property
    def store(self) -> FeatureStore:
        """The detector's inputs."""
        family = FAMILIES.get(self.settings.detector)
        reads_pixels = family.reads_pixels if family else not self.build_detector_config(1).frozen_backbone
        backbone = None if reads_pixels else self.backbone
        return FeatureStore(self.images, backbone, self.input_size, self.run.cache, self.config.encoder)

    @cached_property
    def embedding_store(self) -> FeatureStore | None:
        """The features by which images and objects are compared. Only those of `store` are cached."""
        if self.store.backbone:
            return self.store
        if self.settings.selection == "paper":
            return None
        backbone = fetch_pretrained(self.settings.frozen_backbone, self.run.weights)
        return FeatureStore(self.images, backbone, DEFAULT_INPUT_SIZE, self.run.cache, self.config.encoder)

    def build_detector_config(self, class_count: int) -> "DetectorConfig":
        # Imported late, so that `select` need not load torch.
        from gramsld_ray.detectors.base import DetectorConfig

        family, branches = self.settings.detector, self.settings.branches
        return DetectorConfig(family, class_count, self.backbone, self.input_size, branches, config=self.config)

    def reserve_cache(self, first: Sequence[Sample] = ()) -> None:
        """Reserve cache slots for the features of `first`, then for those of the pool, up to `cache_gb`."""
        self._cached = self.store.reserve_slots(list(dict.fromkeys([*first, *self.samples])), self.settings.cache_gb)

    def get_step(self, kind: str, *inputs: object) -> Step:
        """Return the step keyed by `inputs`, `config` and the package's source digest."""
        return self.run.get_step(kind, compute_source_digest(), self.config.model_dump(), *inputs)

    def get_inference_step(self, kind: str, samples: Sequence[Sample], *inputs: object) -> Step:
        return self.get_step(kind, compute_digest(samples), *inputs)

    def run_inference(
        self, executor: Executor, stage: str, title: str, step: Step, task: InferenceTask, samples: Sequence[Sample]
    ) -> None:
        job = InferenceJob(title, step, task, samples, self._cached)
        run_inference_job(executor, stage, job, self.images, self.requirements)

    def embed_pool(self, executor: Executor) -> PoolEmbeddings:
        store = None if self.settings.selection == "paper" else self.embedding_store
        task = ComputeEmbeddings(store) if store else ComputeAppearance(self.images)
        # Embeddings depend only on what `store.key` covers, so like the cache they outlive an upgrade.
        inputs = "survey", compute_digest(self.samples)
        step = self.run.get_step(*inputs, store.key) if store else self.get_step(*inputs)
        cached = self._cached if store is self.store else ()
        job = InferenceJob("Embedding the images", step, task, self.samples, cached)
        run_inference_job(executor, "features", job, self.images, self.requirements)
        rows = ReadableRows.from_step(step)
        self.report_unreadable(rows.unreadable, executor.reporter)
        samples = [sample for sample in self.samples if sample.name not in rows.unreadable]
        if not samples:
            raise GramsldError(f"No image in {self.images} can be read; see {self.run.unreadable}.")
        return PoolEmbeddings(samples, rows)

    def report_unreadable(self, causes: dict[str, str], reporter: Reporter) -> None:
        if not causes:
            self.run.unreadable.delete()
            return
        self.run.unreadable.write("".join(f"{name}\t{cause}\n" for name, cause in causes.items()).encode())
        reporter.log_warning(f"Skipped {len(causes)} unreadable: {format_names(causes)}. See {self.run.unreadable}.")

"""The full workflow on a labelled dataset, whose ground truth simulates the annotator."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gramsld_ray.config.settings import Settings
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.listing import ImageFile, list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.classes import map_class_ids, remap_class_ids
from gramsld_ray.datasets.labels import Labels, read_dataset, read_labels
from gramsld_ray.engine.executor import Executor
from gramsld_ray.evaluation.error_correlation import compute_error_correlation
from gramsld_ray.evaluation.metrics import Evaluation, evaluate_labels
from gramsld_ray.evaluation.results import BenchmarkResult, BranchResult
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.tasks.detection import Predict, PredictBranches
from gramsld_ray.method.agreement import select_final_labels
from gramsld_ray.pipeline.context import RunContext
from gramsld_ray.pipeline.inference_jobs import iter_readable_rows, parse_prediction_row
from gramsld_ray.pipeline.labelling import label_pool, train_model
from gramsld_ray.pipeline.selection import parse_budget, select_images, uses_active_selection
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.transaction import OutputRecorder

LabelsCallback = Callable[[Labels], OutputRecorder]


@dataclass(frozen=True)
class Split:
    images: Location
    files: list[ImageFile]
    ground_truth: Labels

    @classmethod
    def read(cls, directory: Location, split: str, suffix: str = "") -> "Split":
        images, labels = directory / split, directory / f"{split}.json"
        files = list_images(images)
        ground_truth = read_labels([labels], images, files, empty="empty")
        # Both splits share a cache, and may hold different images of one name, size and time.
        marked = [ImageFile(name, fingerprint + suffix) for name, fingerprint in files if name in ground_truth.images]
        return cls(images, marked, ground_truth)

    def select_labels(self, names: set[str]) -> Labels:
        images = {name: image for name, image in self.ground_truth.images.items() if name in names}
        return replace(self.ground_truth, images=images)


@dataclass(frozen=True)
class LabelledDataset:
    train: Split
    test: Split

    @classmethod
    def read(cls, directory: Location) -> "LabelledDataset":
        return cls(Split.read(directory, "train"), Split.read(directory, "test", "-test"))


@dataclass
class Benchmark:
    """Training sees only the labels of the selected images. All other labels are used for evaluation only."""

    data: LabelledDataset
    run: RunDirectory
    settings: Settings
    executor: Executor

    def run_all(
        self, budget: str | int, batches: int, full: bool, store_labels: LabelsCallback | None = None
    ) -> BenchmarkResult:
        """`store_labels` receives the simulated annotator's labels. The annotation store is never read."""
        train, reporter, human = self.data.train, self.executor.reporter, self.simulate_annotation(budget, batches)
        context = self.create_context(human)
        result = train_model(context, self.executor, human)
        labelling = label_pool(result, human, store_labels(human) if store_labels else None)
        hidden = train.select_labels(train.ground_truth.images.keys() - human.images.keys())
        pool = evaluate_labels(read_dataset(self.run.labels), hidden)
        with reporter.time_stage("testing", include_nested=True):
            initial = self.evaluate_model(result.round_runner.finalise_model(result.rounds, result.rounds[0]))
            gram_sld, branches = self.evaluate_model(result.model), self.evaluate_branches(result.model)
        supervised = None
        if full:
            reporter.log_info("Training on all labels, for comparison.")
            with reporter.time_stage("FS", include_nested=True):
                context = self.create_context(train.ground_truth)
                supervised = self.evaluate_model(train_model(context, self.executor, train.ground_truth).model)
        return BenchmarkResult(labelling, pool, initial, gram_sld, supervised, branches, dict(reporter.seconds))

    def create_context(self, labels: Labels) -> RunContext:
        return RunContext.create(self.run, self.data.train.images, self.data.train.files, self.settings, labels)

    def simulate_annotation(self, budget: str | int, batches: int) -> Labels:
        """Return the ground truth of the images selected in up to `batches` calls of `select`."""
        train = self.data.train
        human, count = train.select_labels(set()), parse_budget(budget, len(train.files), len(train.files))
        batches = min(batches, count) if uses_active_selection(self.create_context(human)) else 1
        for size in map(len, np.array_split(np.arange(count), batches)):
            names = select_images(self.create_context(human), self.executor, size, human)
            human = train.select_labels({*human.images, *names})
            self.executor.reporter.log_info(f"Simulating the annotation of {size} selected images.")
        return human

    def predict_test_split(self, model: Model) -> Labels:
        """Predict on the test split with `min_score` 0."""
        test = self._create_test_context(model)
        step = test.get_inference_step("predictions", test.samples, model.key, 0.0)
        task = Predict(test.store, model, 0.0)
        test.run_inference(self.executor, "testing", "Drawing boxes", step, task, test.samples)
        images = map(parse_prediction_row, iter_readable_rows(step, {}))
        return Labels(model.classes, {image.name: image for image in images}, [])

    def evaluate_model(self, model: Model) -> Evaluation:
        return evaluate_labels(self.predict_test_split(model), self.data.test.ground_truth)

    def evaluate_branches(self, model: Model) -> BranchResult | None:
        if model.detector_config.branches == 1:
            return None
        test, ground_truth = self._create_test_context(model), self.data.test.ground_truth
        step = test.get_inference_step("branches", test.samples, model.key)
        task = PredictBranches(test.store, model)
        test.run_inference(self.executor, "testing", "Comparing the branches", step, task, test.samples)
        rows = [(ground_truth.images[row["name"]], row) for row in step.iter_rows() if not row["error"]]
        ap50, kept = [], []
        for column in PredictBranches.columns:
            images = (replace(t, boxes=Detections.of(**row[column]).to_pixels(t.size_wh)) for t, row in rows)
            predictions = {image.name: image for image in images}
            ap50.append(evaluate_labels(Labels(model.classes, predictions, []), ground_truth).ap50)
            kept.append([select_final_labels(image.boxes, model.thresholds) for image in predictions.values()])
        # The two splits may list their classes in different orders.
        ids = map_class_ids(ground_truth.classes, list(dict.fromkeys([*model.classes, *ground_truth.classes])))
        targets = [remap_class_ids(image.boxes, ids) for image, _ in rows]
        return BranchResult(ap50[0], ap50[1], compute_error_correlation(kept[0], kept[1], targets))

    def _create_test_context(self, model: Model) -> RunContext:
        test, size, backbone = self.data.test, model.detector_config.input_size, model.detector_config.backbone
        context = RunContext(self.run, test.images, test.files, self.settings, size, backbone)
        context.reserve_cache()
        return context

"""The return values of the commands. `summary.py` maps `LabelResult` to its stored form."""

import shlex
from dataclasses import dataclass
from datetime import datetime

from gramsld_ray.evaluation.assessment import QualityAssessment
from gramsld_ray.evaluation.audit import Audit, Provenance
from gramsld_ray.evaluation.intervals import Estimate
from gramsld_ray.evaluation.metrics import Evaluation

REVIEW_BUDGET = 60
"""The default image count of `review`. Half of it is the audit, which gives usefully narrow intervals."""


@dataclass(frozen=True)
class RoundResult:
    number: int
    pseudo_labelled_count: int
    """Pool images that had pseudo-labels when this round trained."""
    scored_count: int
    """Pool images that it scored. The last round, and any on a large pool, scores a sample."""
    agreed_box_count: int
    """Boxes in the scored images that both branches predict with confidence."""
    agreement: float
    """Agreed boxes as a fraction of agreed and disputed boxes."""
    error_count: int
    """False negatives and false positives on validation augmentations of the labelled images."""

    def format_summary(self, pool: int) -> str:
        sample_text = f" on a sample of {self.scored_count}" if self.scored_count < pool else ""
        return (
            f"Round {self.number}: {self.pseudo_labelled_count} of {pool} images admitted, "
            f"{self.agreed_box_count} boxes agreed{sample_text}, agreement {self.agreement:.0%}"
        )


@dataclass(frozen=True)
class LabelResult:
    run: str
    human: int
    """Image count by status, like `confident`, `doubtful` and `unreadable`."""
    confident: int
    doubtful: int
    unreadable: int
    boxes: dict[str, int]
    """Automatic boxes, by class."""
    input_size: int
    rounds: list[RoundResult]
    best_round: int
    stop_reason: str
    seconds: dict[str, float]
    """By stage."""
    provenance: Provenance
    verdict: QualityAssessment
    cross_validated: Estimate | None
    audits: list[Audit]
    """The oldest first. Each describes the labels as they were when `review` exported it."""
    images: str = ""
    """The IMAGES argument, without credentials."""

    @property
    def automatic(self) -> int:
        return self.confident + self.doubtful

    @property
    def count_summary(self) -> str:
        return (
            f"Labelled {self.automatic} images with {sum(self.boxes.values())} boxes: {self.confident} confident, "
            f"{self.doubtful} doubtful. Your {self.human} are unchanged."
        )

    @property
    def next_command(self) -> str:
        """The command that follows the verdict's advice."""
        return shlex.join(self.build_next_arguments(self.run))

    def build_next_arguments(self, run: str) -> list[str]:
        """The arguments of `next_command`, with `run` as the run's path or URI."""
        if not self.automatic:
            return self.build_predict_arguments(run)
        return ["gramsld", "review", run, "--budget", str(min(REVIEW_BUDGET, self.automatic))]

    def build_predict_arguments(self, run: str) -> list[str]:
        return ["gramsld", "predict", run, self.images, "--out", "found.json"]


@dataclass(frozen=True)
class SourceSummary:
    """One entry of a run's annotation store."""

    number: int
    entry_id: str
    """Unique, also where two concurrent writers chose the same `number`."""
    kind: str
    """file, edit, migration, benchmark, object or class."""
    source: str
    """A path, or the description of a class change."""
    image_count: int
    created: datetime
    is_withdrawn: bool


@dataclass(frozen=True)
class ReviewResult:
    audit: list[str]
    """Image names, like `doubtful`."""
    doubtful: list[str]
    package: str


@dataclass(frozen=True)
class PredictResult:
    out: str
    images: int
    boxes: int
    unreadable: dict[str, str]
    """The cause, by image name."""


@dataclass(frozen=True)
class RescoreResult:
    out: str
    boxes: int
    """In the predictions."""
    kept: int
    rescued: int
    """Kept for their context, though ρ alone would drop them."""
    dropped: int
    """Dropped for their context, though ρ alone would keep them."""


@dataclass(frozen=True)
class TuneResult:
    best_file: str
    values: dict[str, float]
    """The searched values as they stand in `best_file`."""
    replaced: bool
    """Whether `values` come from a trial instead of the starting values."""
    reason: str
    completed: int
    """The trial count in this state, as are `pruned` and `failed`."""
    pruned: int
    failed: int


@dataclass(frozen=True)
class BranchResult:
    """The metrics of each branch, on the test split."""

    first_ap50: float
    second_ap50: float
    error_correlation: float
    """The correlation of the branches' false negatives, over the ground-truth objects."""


@dataclass(frozen=True)
class BenchmarkResult:
    """The three models are scored on the test split, and `pool` on the images without human labels."""

    labelling: LabelResult
    pool: Evaluation
    initial: Evaluation
    """IT: trained on only the key images."""
    gram_sld: Evaluation
    full: Evaluation | None
    """FS: trained on all labels."""
    branches: BranchResult | None
    seconds: dict[str, float]

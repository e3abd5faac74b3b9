"""A worker setup hook that injects the faults named by the files in $FAULTS.

A file `STAGE.ACTION` triggers once, at the next call in that stage, and is renamed to `STAGE.ACTION.triggered`.
"""

import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def inject_fault(stage):
    import ray

    for file in Path(os.environ["FAULTS"]).glob(f"{stage}.*"):
        with suppress(FileNotFoundError):
            if file.suffix != ".triggered":
                file.rename(f"{file}.triggered").write_text(ray.get_runtime_context().get_node_id())
                if file.suffix == ".kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                elif file.suffix == ".hold":
                    time.sleep(600)
                elif file.suffix == ".fill":
                    # Without root, only a file size limit makes the kernel fail a write.
                    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
                return


def add_pre_hook(owner, name, action):
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


def crash_on_image(file, *_):
    if (Path(os.environ["FAULTS"]) / f"crash-{file.name}").exists():
        os.kill(os.getpid(), signal.SIGKILL)


def install():
    # Ray's job supervisor is not forked from the fork server, and does not need torch.
    if "torch" not in sys.modules and sys.platform == "linux":
        return
    from gramsld_ray.inference import features
    from gramsld_ray.inference.tasks import detection, diagnostics
    from gramsld_ray.training.tasks import detector

    assert "runtime_resources" in features.__file__, "The worker does not import the job's working directory."
    add_pre_hook(features, "read_image", crash_on_image)
    add_pre_hook(detection.ScoreAgreement, "__call__", lambda *_: inject_fault("scoring"))
    for task_class in (detection.Predict, diagnostics.PredictWithDiagnostics):
        add_pre_hook(task_class, "__call__", lambda *_: inject_fault("predicting"))
    add_pre_hook(
        detector.DetectorTrainingTask,
        "compute_loss",
        lambda task, *_: inject_fault("retraining" if task.start_from else "training"),
    )

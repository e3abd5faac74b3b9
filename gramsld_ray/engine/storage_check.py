"""A check that the worker nodes and the driver share storage."""

import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress

from gramsld_ray.data.storage import Location
from gramsld_ray.errors import GramsldError


def check_shared_storage(node_ids: Iterable[str], run: Location, inputs: Sequence[Location]) -> None:
    """Raise `GramsldError` unless every node can write to `run` and read `inputs`."""
    import ray
    from ray.exceptions import NodeDiedError, TaskUnschedulableError, WorkerCrashedError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # A unique name distinguishes a shared directory from a node's local directory with the same path.
    probe = run / f"steps/probe-{uuid.uuid4().hex}"
    probe.write(b"")
    task, inputs = ray.remote(num_cpus=0, max_retries=0)(_find_storage_error), list(map(_find_existing_path, inputs))
    try:
        strategies = (NodeAffinitySchedulingStrategy(node_id, soft=False) for node_id in node_ids)
        for future in [task.options(scheduling_strategy=each).remote(run, probe, inputs) for each in strategies]:
            # A node that has died needs no storage.
            with suppress(TaskUnschedulableError, NodeDiedError, WorkerCrashedError):
                if message := ray.get(future):
                    raise GramsldError(f"{message}; use storage that every node can reach, such as an s3:// address.")
    finally:
        probe.delete()


def _exists(location: Location) -> bool:
    with suppress(OSError):
        return location.is_file() or location.is_directory()
    return False


def _find_existing_path(location: Location) -> Location:
    """Return `location` or its nearest existing ancestor: a video frame or a broken link has a name but no file."""
    while not _exists(location) and location.parent != location:
        location = location.parent
    return location


def _find_storage_error(run: Location, probe: Location, inputs: Sequence[Location]) -> str | None:
    import ray

    node = f"The worker node {ray.util.get_node_ip_address()}"
    if not _exists(probe):
        return f"{node} cannot see the directory {run}"
    write_probe = probe.parent / f"probe-{uuid.uuid4().hex}"
    try:
        write_probe.write(b"")
        write_probe.delete()
    except OSError as error:
        return f"{node} cannot write to {run} ({error})"
    return next((f"{node} cannot see {location}" for location in inputs if not _exists(location)), None)

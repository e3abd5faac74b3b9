"""The nodes that a cluster has, and those that its autoscaler may add."""

import time
from collections.abc import Callable
from typing import NamedTuple

from gramsld_ray.engine.compat import HEAD_RESOURCE
from gramsld_ray.engine.resources import Node, WorkerResources
from gramsld_ray.errors import GramsldError
from gramsld_ray.progress.reporter import Reporter

MAX_WORKERS_LABEL = "gramsld-max-workers"
"""A head node label with the autoscaler's worker node limit, which Ray does not expose to a driver."""

SCALE_UP_TIMEOUT_S = 20 * 60
"""A cloud machine has to boot and pull an image of several gigabytes."""


class ClusterState(NamedTuple):
    live_nodes: dict[str, Node]
    """By node id."""
    spare_node_capacity: int
    """Worker nodes that may still be added."""

    @classmethod
    def query(cls) -> "ClusterState":
        import ray

        alive = [node for node in ray.nodes() if node["Alive"]]
        limit = max((node["Labels"].get(MAX_WORKERS_LABEL, "") for node in alive), default="") or "0"
        if not limit.isdecimal():
            raise GramsldError(f"The head node's label {MAX_WORKERS_LABEL} must be a number, not {limit!r}.")
        return cls({node["NodeID"]: node["Resources"] for node in alive}, max(int(limit) - (len(alive) - 1), 0))

    def sum_resource(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.live_nodes.values())

    def project_max_nodes(self) -> list[Node]:
        """Return the nodes at full scale. New nodes are assumed to equal the smallest worker with the most GPUs."""
        workers = [node for node in self.live_nodes.values() if HEAD_RESOURCE not in node]
        template = sorted(workers, key=lambda node: (-node.get("GPU", 0), node.get("CPU", 0)))[:1]
        return [*self.live_nodes.values(), *template * self.spare_node_capacity]


def scale_up_cluster(count: int, resource: str, reporter: Reporter, check_lock: Callable[[], None]) -> ClusterState:
    """Wait until the cluster has `count` of `resource`, or can grow no further."""
    import ray

    def is_settled(state: ClusterState) -> bool:
        return state.sum_resource(resource) >= count or not state.spare_node_capacity

    if is_settled(state := ClusterState.query()):
        return state
    reporter.log_info(f"Waiting for the cluster to grow to {count} {resource}.")
    # The autoscaler follows demand. `request_resources` would be overwritten by Ray Data's request.
    demand, start = ray.util.placement_group([{resource: 1}] * count), time.monotonic()
    try:
        while not is_settled(state := ClusterState.query()):
            check_lock()
            _check_timeout(start)
            time.sleep(0.5)
    finally:
        ray.util.remove_placement_group(demand)
    return state


def create_liveness_check(resources: WorkerResources) -> Callable[[], None]:
    """Return a check that raises once no node can host a worker with `resources`; Ray would wait indefinitely."""
    last_feasible_time = time.monotonic()

    def check_liveness() -> None:
        nonlocal last_feasible_time
        state = ClusterState.query()
        nodes = state.live_nodes.values()
        if any(node.get("CPU", 0) >= resources.cpus and node.get("GPU", 0) >= resources.gpus for node in nodes):
            last_feasible_time = time.monotonic()
        elif not state.spare_node_capacity:
            raise GramsldError("The cluster has lost its worker nodes; once they are back, the same command resumes.")
        _check_timeout(last_feasible_time)

    return check_liveness


def _check_timeout(start_time: float) -> None:
    if time.monotonic() - start_time > SCALE_UP_TIMEOUT_S:
        raise GramsldError(f"Timed out after {SCALE_UP_TIMEOUT_S} s waiting for worker nodes; run `ray status`.")

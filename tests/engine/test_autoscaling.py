import pytest

from gramsld_ray import GramsldError
from gramsld_ray.engine import autoscaling
from gramsld_ray.engine.autoscaling import ClusterState, create_liveness_check
from gramsld_ray.engine.resources import WorkerResources, limit_gpus, plan_inference_workers

HEAD = {"node:__internal_head__": 1}
GPU_NODE = {"CPU": 8, "GPU": 2, "memory": 2**36}


@pytest.mark.parametrize(
    ("capacity", "gpus", "resources"),
    [
        (0, None, WorkerResources(2, 1, 1, 4)),
        (3, None, WorkerResources(8, 1, 1, 4)),
        (3, 3, WorkerResources(3, 1, 1, 4)),
        (1, 0, WorkerResources(16, 1, 0, 1)),
    ],
)
def test_project_max_nodes_includes_spare_capacity_within_gpu_limit(capacity, gpus, resources):
    nodes = ClusterState({"head": HEAD, "first": GPU_NODE}, capacity).project_max_nodes()
    assert plan_inference_workers(limit_gpus(nodes, gpus), None, 100) == resources


@pytest.mark.parametrize(("capacity", "timeout_s", "cause"), [(0, 60, "lost its worker nodes"), (1, -1, "Timed out")])
def test_create_liveness_check_raises_without_feasible_nodes(monkeypatch, capacity, timeout_s, cause):
    check = create_liveness_check(WorkerResources(2, 1, 1, 4))
    for cluster_state in (ClusterState({"head": HEAD, "first": GPU_NODE}, 0), ClusterState({"head": HEAD}, 1)):
        monkeypatch.setattr(ClusterState, "query", lambda cluster_state=cluster_state: cluster_state)
        check()
    monkeypatch.setattr(ClusterState, "query", lambda: ClusterState({"head": HEAD, "no GPU": {"CPU": 4}}, capacity))
    monkeypatch.setattr(autoscaling, "SCALE_UP_TIMEOUT_S", timeout_s)
    with pytest.raises(GramsldError, match=cause):
        check()

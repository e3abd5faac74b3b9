import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray import GramsldError
from gramsld_ray.engine.resources import plan_inference_workers, plan_training_workers


def create_node(cpus, gpus=0, memory_gb=64):
    return {"CPU": cpus, "GPU": gpus, "memory": memory_gb * 2**30}


def count_schedulable_workers(nodes, resources):
    """Ray's arithmetic, in units of 1e-4."""
    request = {name: round(1e4 * size) for name, size in {"CPU": resources.cpus, "GPU": resources.gpus}.items() if size}
    return sum(min(10_000 * node[name] // size for name, size in request.items()) for node in nodes)


CLUSTERS = st.lists(st.builds(create_node, st.integers(4, 64), st.integers(0, 4), st.integers(1, 256)), min_size=1)


@given(CLUSTERS, st.integers(1, 10**6))
def test_plan_inference_workers_fits_the_cluster(nodes, image_count):
    resources = plan_inference_workers(nodes, None, image_count)
    assert 1 <= resources.workers <= count_schedulable_workers(nodes, resources)
    assert resources.workers >= sum(node["GPU"] for node in nodes)


@given(CLUSTERS, st.integers(2, 64))
def test_plan_training_workers_fits_the_cluster_and_the_batch(nodes, batch_size):
    resources = plan_training_workers(nodes, None, batch_size)
    assert 1 <= resources.workers <= min(count_schedulable_workers(nodes, resources), batch_size // 2)
    assert bool(resources.gpus) == any(node["GPU"] for node in nodes)


@pytest.mark.parametrize(
    ("nodes", "requested"), [([create_node(0)], None), ([create_node(2)], 5), ([create_node(8, gpus=1)], 2)]
)
def test_plan_training_workers_rejects_infeasible_requests(nodes, requested):
    with pytest.raises(GramsldError, match="cluster has"):
        plan_training_workers(nodes, requested, batch_size=8)


def test_plan_inference_workers_scales_with_images_and_memory():
    def count_workers(node, image_count=10**6):
        return plan_inference_workers([node], None, image_count).workers

    node = create_node(16, gpus=1)
    assert 1 == count_workers(node, 300) < count_workers(node) < count_workers(node | {"accelerator_type:H100": 1})
    assert count_workers(create_node(16, gpus=1, memory_gb=6)) < count_workers(node)
    assert count_workers(create_node(16, memory_gb=6)) < count_workers(create_node(16)) == 16

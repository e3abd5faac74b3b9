from gramsld_ray.data.storage import Location
from gramsld_ray.engine.batch_inference import get_part_size
from gramsld_ray.engine.resources import WorkerResources
from gramsld_ray.runs.directory import Step

CPUS, GPU = WorkerResources(2, 1, 0, 1), WorkerResources(8, 1, 0.125, 3)


def test_get_part_size_is_stable_across_hardware(tmp_path):
    cpu_step, gpu_step = (Step(Location.parse(tmp_path / name)) for name in ("cpus", "gpu"))
    assert [get_part_size(cpu_step, 20_000, resources) for resources in (CPUS, GPU)] == [16, 16]
    assert [get_part_size(gpu_step, 20_000, resources) for resources in (GPU, CPUS)] == [256, 256]

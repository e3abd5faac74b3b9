from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.optimize import linear_sum_assignment

from gramsld_ray.data.augmentation import resize_image
from gramsld_ray.inference.onnx import operators


@cache
def compile_function(signature, call):
    header = f'<ir_version: 10, opset_import: ["": {operators.OPSET}, "gramsld": 1]>'
    graph = onnx.parser.parse_model(f"{header} test {signature} {{ out = gramsld.{call} }}")
    session = onnxruntime.InferenceSession(operators.inline_functions(graph).SerializeToString())
    return lambda **inputs: session.run(None, {name: np.asarray(value) for name, value in inputs.items()})[0]


def generate_noise(width, height):
    """Noise is the worst case for differences between resamplers."""
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    "input_wh", [(640, 480), (112, 84), (56, 42), (20, 15), (60, 40), (300, 20), (50, 300), (1, 1)], ids=str
)
def test_resize_image_matches_opencv(input_wh):
    run = compile_function("(uint8[h, w, 3] rgb, int64[2] size) => (uint8[y, x, 3] out)", "resize_image(rgb, size)")
    rgb = generate_noise(*input_wh)
    error = np.abs(run(rgb=rgb, size=[56, 42]).astype(int) - resize_image(rgb, (56, 42)))
    assert error.max() <= 1
    # How OpenCV rounds when it enlarges depends on its build.
    assert error.mean() < 0.002 or input_wh[0] <= 56


@pytest.mark.parametrize("shape", [(1, 0), (1, 1), (3, 9), (9, 3), (40, 40)])
@pytest.mark.parametrize("density", [0, 0.1, 0.5, 1])
def test_solve_assignment_matches_scipy(shape, density):
    run = compile_function("(float[n, m] gain) => (int64[m] out)", "solve_assignment(gain)")
    rng = np.random.default_rng(0)
    for _ in range(10):
        gain = rng.random(shape, dtype=np.float32) * (rng.random(shape) < density)
        rows, columns = linear_sum_assignment(gain, maximize=True)
        expected = np.full(shape[1], -1)
        expected[columns] = np.where(gain[rows, columns] > 0, rows, -1)
        assert run(gain=gain).tolist() == expected.tolist()

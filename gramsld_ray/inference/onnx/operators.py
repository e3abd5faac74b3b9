# mypy: ignore-errors
"""OpenCV's resizing and SciPy's assignment solver, in standard ONNX operators.

These functions are not run as Python: onnxscript compiles their source, including control flow.
"""

import onnx
import onnx.inliner
from onnx import TensorProto
from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.values import Opset

OPSET = op.version
DOMAIN = Opset("gramsld", 1)

_INFEASIBLE_COST = 1e9


@script(DOMAIN)
def _to_uint8(values):
    return op.Cast(op.Clip(op.Round(values), 0.0, 255.0), to=TensorProto.UINT8)


@script(DOMAIN)
def _to_double(values):
    return op.Cast(values, to=TensorProto.DOUBLE)


@script(DOMAIN)
def _downscale_rows(values, out_size):
    """Area-resample the first of three axes to `out_size`."""
    in_size = op.Gather(op.Shape(values), 0)
    zoom, targets = _to_double(out_size) / _to_double(in_size), op.Range(0, out_size, 1)
    previous_coverage = _to_double(targets * 0)
    total = op.Constant(value_float=0.0)
    for tap in range(in_size / out_size + 2):
        source = targets * in_size / out_size + tap
        coverage = op.Min(_to_double(source + 1) * zoom - _to_double(targets), _to_double(1))
        weight = op.Unsqueeze(op.Cast(coverage - previous_coverage, to=TensorProto.FLOAT), [1, 2])
        total = total + op.Gather(values, op.Min(source, in_size - 1)) * weight
        previous_coverage = op.Identity(coverage)
    return total


@script(DOMAIN)
def _compute_two_taps(values, out_size):
    """OpenCV's approximation of `_downscale_rows`: the two terms of each output row, with weights scaled by 2048."""
    in_size = op.Gather(op.Shape(values), 0)
    zoom, targets = _to_double(out_size) / _to_double(in_size), _to_double(op.Range(0, out_size, 1))
    source = op.Cast(targets * op.Reciprocal(zoom), to=TensorProto.INT64)
    remainder = op.Relu(op.Cast(targets + _to_double(1) - _to_double(source + 1) * zoom, to=TensorProto.FLOAT))
    weight = op.Unsqueeze(op.Round((remainder - op.Floor(remainder)) * 2048.0), [1, 2])
    return op.Gather(values, source) * (2048.0 - weight), op.Gather(values, op.Min(source + 1, in_size - 1)) * weight


@script(DOMAIN)
def resize_image(rgb, size_wh):
    """Like `augmentation.resize_image`, with OpenCV's summation order and rounding: one grey level can move boxes."""
    # Transposed outside the `if`, where onnxruntime cannot move it past Resize and so break that.
    planes = op.Cast(op.Transpose(rgb, perm=[2, 0, 1]), to=TensorProto.FLOAT)
    old_width, old_height = op.Gather(op.Shape(rgb), 1), op.Gather(op.Shape(rgb), 0)
    width, height = op.Gather(size_wh, 0), op.Gather(size_wh, 1)
    if width < old_width:
        columns = op.Transpose(planes, perm=[2, 1, 0])
        if height > old_height:
            left, right = _compute_two_taps(columns, width)
            upper, lower = _compute_two_taps(op.Transpose(op.Floor((left + right) / 16.0), perm=[1, 0, 2]), height)
            downscaled = op.Floor((op.Floor(upper / 65536.0) + op.Floor(lower / 65536.0) + 2.0) / 4.0)
        else:
            # Halves round up only where both sides are halved.
            halved = op.Cast(op.And(old_width == width * 2, old_height == height * 2), to=TensorProto.FLOAT)
            downscaled = (
                _downscale_rows(op.Transpose(_downscale_rows(columns, width), perm=[1, 0, 2]), height) + halved * 0.1
            )
        scaled = op.Transpose(downscaled, perm=[2, 0, 1])
    else:
        sizes = op.Concat([1, 3], op.Gather(size_wh, [1, 0]), axis=0)
        scaled = op.Squeeze(op.Resize(op.Unsqueeze(planes, [0]), None, None, sizes, mode="cubic"), [0])
    return op.Transpose(_to_uint8(scaled), perm=[1, 2, 0])


@script(DOMAIN)
def solve_assignment(gain):
    """Return each column's row, or -1, in the matching that maximises the sum of positive `gain` (rows, columns).

    The Hungarian method, as in SciPy's `linear_sum_assignment`: each row is added by the shortest augmenting path.
    Every row has a dummy column of cost 0, which leaves it unmatched.
    """
    row_count, column_count = op.Gather(op.Shape(gain), 0), op.Gather(op.Shape(gain), 1)
    rows, columns = op.Range(0, row_count, 1), op.Range(0, column_count + row_count, 1)
    dummy_cost = op.Cast(op.Unsqueeze(rows, [1]) != rows, to=TensorProto.FLOAT) * _INFEASIBLE_COST
    cost = op.Concat(op.Where(gain > 0.0, -gain, _INFEASIBLE_COST), dummy_cost, axis=1)
    unassigned = columns * 0 - 1
    assigned_row = op.Identity(unassigned)
    potential = op.Cast(columns * 0, to=TensorProto.FLOAT)
    for row in range(row_count):
        distance = op.Gather(cost, row) + potential
        predecessor = op.Identity(unassigned)
        visited = columns < 0
        column = op.ArgMin(distance, keepdims=0)
        is_assigned = op.Gather(assigned_row, column) >= 0
        while is_assigned:
            visited = op.Or(visited, columns == column)
            reduced_cost = op.Gather(cost, op.Gather(assigned_row, column)) + potential
            new_distance = op.Gather(distance, column) + reduced_cost - op.Gather(reduced_cost, column)
            shorter = op.And(new_distance < distance, op.Not(visited))
            distance = op.Where(shorter, new_distance, distance)
            predecessor = op.Where(shorter, column, predecessor)
            column = op.ArgMin(op.Where(visited, _INFEASIBLE_COST, distance), keepdims=0)
            is_assigned = op.Gather(assigned_row, column) >= 0
        potential = op.Where(visited, potential + op.Gather(distance, column) - distance, potential)
        on_path = column >= 0
        while on_path:
            previous = op.Gather(predecessor, column)
            on_path = previous >= 0
            new_row = op.Where(on_path, op.Gather(assigned_row, previous), row)
            assigned_row = op.Where(columns == column, new_row, assigned_row)
            column = op.Identity(previous)
    return op.Slice(assigned_row, [0], op.Shape(gain, start=1))


def inline_functions(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return `graph` with each call of this module's functions replaced by its body."""
    for function in (_to_uint8, _to_double, _downscale_rows, _compute_two_taps, resize_image, solve_assignment):
        graph.functions.append(function.to_function_proto())
        _drop_literal_casts(graph.functions[-1].node)
    graph = onnx.inliner.inline_local_functions(graph)
    del graph.opset_import[:]
    graph.opset_import.add(domain="", version=OPSET)
    return graph


def _drop_literal_casts(nodes):
    """Remove onnxscript's casts of literals, which are redundant here and make onnxruntime warn at each start."""
    for node in nodes:
        if node.op_type == "CastLike":
            node.op_type = "Identity"
            del node.input[1:]
        for attribute in node.attribute:
            _drop_literal_casts(attribute.g.node)

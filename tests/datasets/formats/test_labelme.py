def make_shape(label, left, group_id):
    return {"label": label, "points": [[left, 10], [left + 5, 20]], "shape_type": "rectangle", "group_id": group_id}


def test_collect_labelme_merges_shapes_with_one_class_and_group(read_export):
    shapes = [("cup", 0, 0), ("cup", 10, None), ("cup", 20, 0), ("jar", 30, 0), ("cup", 40, 1), ("cup", 50, None)]
    files = {
        "a.json": {"shapes": [make_shape(*shape) for shape in shapes]},
        "b.json": {"shapes": [make_shape("cup", 70, 0)]},
    }
    boxes = read_export(files).boxes
    extents = [(label, left, right) for label, left, _, right, _ in boxes["a.jpg"]]
    assert extents == [("cup", 0, 25), ("cup", 10, 15), ("jar", 30, 35), ("cup", 40, 45), ("cup", 50, 55)]
    assert boxes["b.jpg"] == [("cup", 70, 10, 75, 20)]

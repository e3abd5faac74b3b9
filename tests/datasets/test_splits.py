from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.data.video import format_frame_name
from gramsld_ray.datasets.splits import assign_splits

CLASSES = ["cup", "jar", "lid"]


def make_image(name, class_ids, status="human"):
    return LabelledImage(name, (9, 9), Detections.of([[0, 0, 5, 5]] * len(class_ids), list(class_ids)), status)


def get_class_ids(images, splits, split):
    return {int(index) for image in images if splits[image.name] == split for index in image.boxes.class_id}


def test_assign_splits_puts_every_class_in_both_splits():
    images = [make_image(f"{index}.jpg", [0]) for index in range(56)]
    images += [make_image(f"jar{index}.jpg", [1]) for index in range(2)]
    images += [make_image(f"lid{index}.jpg", [2], "confident") for index in range(2)]
    splits = assign_splits(images, CLASSES, WarningCollector())
    assert get_class_ids(images, splits, "val") == get_class_ids(images, splits, "train") == {0, 1, 2}
    assert list(splits.values()).count("val") == 6


def test_assign_splits_reports_a_class_with_one_image():
    images, warnings = [make_image(f"{index}.jpg", [0] if index else [0, 2]) for index in range(20)], WarningCollector()
    assert assign_splits(images, CLASSES, warnings)["0.jpg"] == "train"
    assert warnings.format_messages() == ["Classes in too few images or videos are only in `train`: lid."]


@given(st.lists(st.lists(st.sets(st.integers(0, 2)), min_size=1, max_size=6), min_size=1, max_size=6))
def test_assign_splits_never_divides_a_video_and_keeps_classes_in_training(videos):
    images = [
        make_image(format_frame_name(f"{video_index}.mp4", frame_index), class_ids)
        for video_index, frames in enumerate(videos)
        for frame_index, class_ids in enumerate(frames)
    ]
    splits = assign_splits(images, CLASSES, WarningCollector())
    assert len({(name.partition("_")[0], split) for name, split in splits.items()}) == len(videos)
    assert get_class_ids(images, splits, "val") <= get_class_ids(images, splits, "train")
    assert "train" in splits.values()

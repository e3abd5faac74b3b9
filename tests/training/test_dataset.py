from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.config.settings import Settings
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.samples import Sample
from gramsld_ray.training.dataset import TrainingSet, sample_refiner_boxes


@given(st.integers(0, 9))
def test_sample_refiner_boxes_bounds_the_count_and_keeps_every_class(seed):
    images = {Sample(str(i), ""): Detections.of([[0, 0, 1, 1]] * 50, int(i == 77)) for i in range(200)}
    selected = Detections.concat(list(sample_refiner_boxes(images, seed).values()))
    assert (len(selected), set(selected.class_id)) == (4000, {0, 1})


@given(st.lists(st.integers(0, 4), min_size=1, max_size=15), st.integers(0, 9))
def test_hold_out_splits_images_disjointly_and_trains_on_every_class(class_ids, seed):
    images = {str(i): LabelledImage(str(i), (9, 9), Detections.of([1, 1, 8, 8], c)) for i, c in enumerate(class_ids)}
    training_set = TrainingSet.from_labels(
        Labels(list("abcde"), images, []), [Sample(name, "") for name in images], Settings(views=9)
    )
    for fold in training_set.split_folds(3, seed):
        subset = training_set.hold_out(fold)
        assert (
            {sample.name for sample in subset.validation_views}
            == fold
            == images.keys() - {s.name for s in subset.examples}
        )
        assert {int(boxes.class_id[0]) for boxes in subset.images.values()} == set(class_ids)

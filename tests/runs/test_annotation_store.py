import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray import GramsldError
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.binding import bind_annotations
from gramsld_ray.runs.content import ContentHasher
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.entries import ClassEntry, ImageReference, ObjectEntry
from gramsld_ray.runs.history import REJECTED, are_boxes_equal
from gramsld_ray.runs.store import AnnotationStore

WRITER_SCRIPT = """
import itertools, sys
from gramsld_ray.data.storage import Location
from gramsld_ray.runs.entries import ImageLabel, LabelsEntry
from gramsld_ray.runs.store import AnnotationStore
store = AnnotationStore(Location.parse(sys.argv[1]))
for index in itertools.count():
    boxes = [(1, 1, 2, 2, 0, False)] * 5000
    image = ImageLabel(name=str(index), size_wh=(9, 9), content_hash="h", byte_count=1, boxes=boxes)
    print(store.append(LabelsEntry(source="app", origin="edit", classes=["cat"], images=[image])), flush=True)
"""


def test_append_survives_sigkill_of_concurrent_writers(tmp_path):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, tmp_path], stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    try:
        acknowledged_ids = [writer.stdout.readline().strip() for _ in range(8) for writer in writers]
    finally:
        for writer in writers:
            writer.kill()
    for writer in writers:
        with writer:
            acknowledged_ids += writer.stdout.read().split()
    store = AnnotationStore(Location.parse(tmp_path))
    assert len(set(acknowledged_ids)) == len(acknowledged_ids) and set(acknowledged_ids) <= store.entries.keys()
    assert {len(entry.images[0].boxes) for entry in store.entries.values()} == {5000}


def test_refresh_reads_only_new_entries_and_converges(tmp_path):
    stores = [AnnotationStore(Location.parse(tmp_path)) for _ in range(2)]
    for store, name in zip(stores, ("cat", "dog"), strict=True):
        store.stage(ClassEntry(operation="add", name=name))
        store.commit()
    for store in stores:
        store.refresh()
    for file in tmp_path.iterdir():
        file.write_text("not read again")
    stores[0].append(ClassEntry(operation="rename", name="cat", target="lynx"))
    stores[1].refresh()
    first, second = (store.state.classes.list_classes() for store in stores)
    assert first == second and set(first.values()) == {"lynx", "dog"}


@pytest.mark.parametrize(("change", "cause"), [({"format": 99}, "newer gramsld"), ({"name": None}, "is damaged")])
def test_refresh_names_an_invalid_entry(tmp_path, change, cause):
    entry_id = AnnotationStore(Location.parse(tmp_path)).append(ClassEntry(operation="add", name="cat"))
    file = tmp_path / f"{entry_id}.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(GramsldError, match=f"{entry_id}.*{cause}"):
        AnnotationStore(Location.parse(tmp_path))


def test_bind_annotations_applies_object_answers(workspace):
    export = workspace.write_export("1.json", {"a.bmp": [("cat", 0), ("cat", 20)]})
    workspace.import_labels(export)
    run, directory = RunDirectory.check(workspace.run), Location.parse(workspace.images)
    store, hasher, fingerprints = (
        AnnotationStore(run.annotation_store),
        ContentHasher(run, Reporter()),
        dict(list_images(directory)),
    )
    hashes = hasher.hash_images(directory, fingerprints)
    for name, x, class_name in [
        ("a.bmp", 0, None),
        ("a.bmp", 21, "dog"),
        ("b.bmp", 0, "cat"),
        ("b.bmp", 1, None),
        ("b.bmp", 30, "dog"),
    ]:
        image = ImageReference(name=name, size_wh=(80, 60), content_hash=hashes[name], byte_count=0)
        store.append(ObjectEntry(source="app", image=image, xyxy=(x, 5, x + 10, 15), class_name=class_name))
    answers = bind_annotations(store.state, directory, fingerprints, hasher).build_answers()
    assert {name: boxes.class_id.tolist() for name, boxes in answers.items()} == {"b.bmp": [REJECTED, 1]}
    assert workspace.import_boxes(export) == {"a.bmp": [("dog", 21)]}


COORDINATES = st.integers(0, 20).map(float)


@given(st.lists(st.tuples(*[COORDINATES] * 4, st.integers(0, 2), st.booleans()), min_size=1, max_size=8), st.randoms())
def test_are_boxes_equal_ignores_only_order_and_rounding(boxes, generator):
    rounded = [(box[0] + generator.uniform(-0.01, 0.01), *box[1:]) for box in generator.sample(boxes, len(boxes))]
    assert are_boxes_equal(boxes, rounded)
    assert not are_boxes_equal(boxes, [(rounded[0][0] + 0.5, *rounded[0][1:]), *rounded[1:]])
    assert not are_boxes_equal(boxes, [(*rounded[0][:4], 3, rounded[0][5]), *rounded[1:]])

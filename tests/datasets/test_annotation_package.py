import json
from pathlib import Path

import pytest
from PIL import Image
from pyarrow import fs

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.annotation_package import write_package
from gramsld_ray.errors import GramsldError


@pytest.fixture
def images(tmp_path):
    (tmp_path / "pool").mkdir()
    for name in ("a.jpg", "b.jpg"):
        Image.new("RGB", (100, 60)).save(tmp_path / "pool" / name)
    return Location.parse(tmp_path / "pool")


@pytest.fixture(params=["local", "remote"])
def package(request, tmp_path):
    if request.param == "local":
        return Location.parse(tmp_path / "run/package")
    return Location(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "run/package")


def make_items(*names):
    return [LabelledImage(name, (100, 60), Detections.of([10, 20, 40, 35])) for name in names]


def read_tree(root):
    return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def test_write_package_skips_and_reports_a_missing_image(images, package):
    write_package(package, images, ["cup"], make_items("a.jpg"))
    result = write_package(package, images, ["cup"], make_items("b.jpg", "deleted.jpg"))
    assert result.names == ["b.jpg"] and "deleted.jpg (the file is missing" in result.warnings[0]
    assert [entry.base_name for entry in (package / "images").list_entries()] == ["b.jpg"]
    assert len(json.loads((package / "label-studio/tasks.json").read())) == 1


@pytest.mark.parametrize(("classes", "name"), [(["cup"], "deleted.jpg"), (["control\x01"], "b.jpg")])
def test_write_package_changes_nothing_on_failure(images, package, tmp_path, classes, name):
    write_package(package, images, ["cup"], make_items("a.jpg"))
    (package / "images/a.xml").write(b"labels")
    expected = read_tree(tmp_path / "run")
    with pytest.raises(GramsldError):
        write_package(package, images, classes, make_items(name))
    assert read_tree(tmp_path / "run") == expected


@pytest.mark.parametrize("has_size_manifest", [False, True])
def test_write_package_keeps_an_edit_of_equal_size(images, package, tmp_path, has_size_manifest):
    write_package(package, images, ["cup"], make_items("a.jpg"))
    if has_size_manifest:
        sizes = {str(path): len(content) for path, content in read_tree(tmp_path / "run/package").items()}
        (package / ".gramsld-copies").write(json.dumps(sizes).encode())
    edited = (package / "annotations.xml").read().replace(b'xtl="10"', b'xtl="12"')
    (package / "annotations.xml").write(edited)
    result = write_package(package, images, ["cup"], make_items("b.jpg"))
    assert (tmp_path / "run/kept-from-package-1/annotations.xml").read_bytes() == edited
    assert not (tmp_path / "run/kept-from-package-1/images").exists()
    assert "kept-from-package-1" in result.warnings[0]

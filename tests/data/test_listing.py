import os

import pytest
from pyarrow import fs

from gramsld_ray.data.images import UnreadableImageError, read_image
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.errors import GramsldError


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")


def list_names(directory, exclude=None):
    return [file.name for file in list_images(Location.parse(directory), exclude and Location.parse(exclude))]


@pytest.mark.parametrize("is_local", [True, False])
def test_list_images_excludes_hidden_files_and_the_run(tmp_path, is_local):
    expected = ["a/1.JPG", "b.heic", "café 1.png", "run2/c.jpg"]
    excluded = ["._b.jpg", "Thumbs.db", ".cache/d.jpg", "__MACOSX/e.jpg", "run/f.jpg", "x.jpg/notes.txt"]
    create_files(tmp_path / "images", *expected, *excluded)
    store = Location(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "images")
    directory = Location.parse(tmp_path / "images") if is_local else store
    assert list_names(directory, directory / "run") == expected


def test_list_images_ignores_an_exclusion_that_contains_the_root(tmp_path):
    create_files(tmp_path, "images/a.jpg")
    assert (
        list_names(tmp_path / "images", tmp_path) == list_names(tmp_path / "images", tmp_path / "images") == ["a.jpg"]
    )


def test_list_images_rejects_a_missing_or_empty_directory(tmp_path):
    with pytest.raises(GramsldError, match="no directory"):
        list_names(tmp_path / "nowhere")
    with pytest.raises(GramsldError, match="holds no images"):
        list_names(tmp_path)


def test_list_images_changes_the_fingerprint_of_a_modified_file(tmp_path):
    create_files(tmp_path, "a.jpg")
    before = list_images(Location.parse(tmp_path))
    assert list_images(Location.parse(tmp_path)) == before
    os.utime(tmp_path / "a.jpg", (1, 1))
    assert list_images(Location.parse(tmp_path)) != before


def test_list_images_follows_symlinks_once_and_lists_broken_ones(tmp_path):
    create_files(tmp_path, "images/z/a.jpg", "outside/b.jpg", "private/c.jpg")
    directory = tmp_path / "images"
    links = {"alias": "z", "z/loop": "..", "up": "..", "more": "../outside", "gone.jpg": "x", "me.jpg": "me.jpg"}
    for link, target in links.items():
        (directory / link).symlink_to(target)
    assert list_names(directory) == ["gone.jpg", "me.jpg", "more/b.jpg", "z/a.jpg"]
    for name in ("gone.jpg", "me.jpg"):
        with pytest.raises(UnreadableImageError, match="broken link"):
            read_image(Location.parse(directory) / name)


def test_list_images_escapes_a_non_utf8_name(tmp_path):
    try:
        create_files(tmp_path, os.fsdecode(b"caf\xe9.jpg"))
    except OSError:
        pytest.skip("This file system holds only UTF-8 names.")
    assert list_names(tmp_path) == ["caf\\xe9.jpg"]
    with pytest.raises(UnreadableImageError, match="not UTF-8"):
        read_image(Location.parse(tmp_path) / "caf\\xe9.jpg")

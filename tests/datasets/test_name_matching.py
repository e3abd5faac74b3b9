import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.datasets.name_matching import NameIndex
from gramsld_ray.errors import GramsldError

IMAGE_NAMES = ["a/001.jpg", "b/001.jpg", "a/002.jpg", "x.jpg", "x.png", "My café (2).JPG", "y.jpg", "a/y.jpg"]


def match_names(*written, image_names=IMAGE_NAMES):
    return {name: result.name for name, result in NameIndex(image_names).match(written, "labels.json").items()}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("nothing.jpg", None),
        ("b/002.jpg", None),
        ("./a/001.jpg", "a/001.jpg"),
        ("C:\\Users\\me\\photos\\b\\001.JPG", "b/001.jpg"),
        ("/home/me/photos/y.jpg", "y.jpg"),
        ("/home/me/photos/a/y.jpg", "a/y.jpg"),
        ("002.jpg", "a/002.jpg"),
        ("002.png", "a/002.jpg"),
        ("x.PNG", "x.png"),
        ("My cafe\u0301 (2).jpg", "My café (2).JPG"),
        ("/data/local-files/?d=photos/My%20caf%C3%A9%20(2).JPG", "My café (2).JPG"),
        ("/data/upload/3/0a1b2c3d-My_café_2.JPG", "My café (2).JPG"),
        ("images/12345678__0a1b2c3d-x.png", "x.png"),
        ("x_png.rf.6e35192bbbb13f887540067e07d5d660.jpg", "x.png"),
    ],
)
def test_match_finds_the_only_fitting_image(written, expected):
    assert match_names(written).get(written) == expected


@pytest.mark.parametrize(
    ("written", "both"),
    [("001.jpg", "a/001.jpg, b/001.jpg"), ("x.bmp", "x.jpg, x.png"), ("0a1b2c3d__y.jpg", "a/y.jpg, y.jpg")],
)
def test_match_reports_both_candidates_of_an_ambiguous_name(written, both):
    with pytest.raises(GramsldError, match=both):
        match_names(written)


def test_match_prefers_the_closer_name_and_rejects_a_tie():
    assert match_names("002.png", "002.jpg") == {"002.jpg": "a/002.jpg"}
    with pytest.raises(GramsldError, match=r"c/002\.jpg, d/002\.jpg all match"):
        match_names("c/002.jpg", "d/002.jpg", image_names=["002.jpg"])


@given(st.sets(st.text("aA/\\. é%_", min_size=1, max_size=6)))
def test_match_maps_image_names_to_themselves(names):
    assert match_names(*names, image_names=names) == {name: name for name in names}


def test_match_uses_directories_for_many_equal_file_names():
    index = NameIndex(f"site{site}/cam{camera}/1.jpg" for site in range(4) for camera in range(4))
    matches = index.match(["D:/site2/cam3/1.jpg", "labels/site1/cam0/1.txt"], "labels")
    assert [match.name for match in matches.values()] == ["site2/cam3/1.jpg", "site1/cam0/1.jpg"]
    with pytest.raises(GramsldError, match="could be any of site0/cam3"):
        index.match(["cam3/1.jpg"], "labels")


@pytest.mark.parametrize(
    ("deleted", "others", "images"),
    [
        ("monday/1.jpg", [], ["tuesday/1.jpg"]),
        ("monday/1.jpg", [], ["tuesday/1.jpg", "wednesday/1.jpg"]),
        ("C:\\photos\\monday\\1.JPG", [], ["tuesday/1.jpg"]),
        ("/data/local-files/?d=photos/monday/1.jpg", [], ["tuesday/1.jpg"]),
        ("monday/camera/1.jpg", [], ["tuesday/camera/1.jpg"]),
        ("train/images/1.jpg", [], ["val/images/1.jpg"]),
        ("export/labels/monday/1.txt", [], ["tuesday/1.jpg"]),
        ("export/labels/train/monday/1.txt", ["export/labels/train/tuesday/2.txt"], ["1.jpg", "tuesday/2.jpg"]),
        ("monday/1.jpg", ["2.jpg"], ["1.jpg", "2.jpg"]),
        ("/photos/monday/1.jpg", ["/photos/tuesday/2.jpg"], ["1.jpg", "tuesday/2.jpg"]),
        ("1.jpg", ["tuesday/2.jpg"], ["tuesday/1.jpg", "tuesday/2.jpg"]),
        ("1.jpg", ["2.jpg"], ["1.png", "2.jpg"]),
    ],
)
def test_match_omits_a_deleted_image_whose_file_name_exists_elsewhere(deleted, others, images):
    assert list(NameIndex(images).match([deleted, *others], "export")) == others


@pytest.mark.parametrize(
    ("written", "images"),
    [
        (["export/1.txt"], ["tuesday/1.jpg"]),
        (["export/labels/train/1.txt"], ["tuesday/1.jpg"]),
        (["export/1.txt", "export/batch2/2.txt"], ["1.jpg", "2.jpg"]),
        (["/data/upload/4/1.jpg"], ["tuesday/1.jpg"]),
        (["images/1.jpg"], ["tuesday/1.jpg"]),
        (["D:/batch/1.jpg", "D:/batch/2.jpg"], ["monday/1.jpg", "tuesday/2.jpg"]),
        (["1.jpg", "2.jpg"], ["1.jpg", "2.heic"]),
        (["export/ a.txt", "export/a.txt", "export/A.txt"], [" a.jpg", "a.jpg", "A.jpg"]),
    ],
)
def test_match_accepts_flattened_and_converted_copies(written, images):
    assert [match.name for match in NameIndex(images).match(written, "export").values()] == images

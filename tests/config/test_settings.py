import re
from pathlib import Path

import pytest

from gramsld_ray import GramsldError
from gramsld_ray.config.families import FAMILIES
from gramsld_ray.config.settings import Settings, load_settings, parse_pairs


def test_load_settings_applies_preset_then_file_then_overrides(tmp_path):
    (tmp_path / "mine.yaml").write_text("\ufeffalpha: 2\r\nbeta: 3\r\ncooccurrence: off\r\n")
    settings = load_settings("paper", tmp_path / "mine.yaml", parse_pairs(["beta=1e-1"]))
    assert settings.get_values("selection", "alpha", "beta", "cooccurrence") == {
        "selection": "paper",
        "alpha": 2,
        "beta": 0.1,
        "cooccurrence": "off",
    }


@pytest.mark.parametrize("text", ["[1, 2]", "beta: [", "beta: .nan", "bet: 1", "[" * 5000])
def test_load_settings_names_an_invalid_file(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(GramsldError, match=r"mine\.yaml"):
        load_settings(config=tmp_path / "mine.yaml")


def test_settings_defaults_match_the_docs():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", page, flags=re.MULTILINE)
    assert parse_pairs(f"{name}={value}" for name, value in rows) == Settings().model_dump()


def test_family_defaults_match_the_docs():
    page = (Path(__file__).parents[2] / "docs/families.md").read_text()
    table = page[page.index("| `--detector` |") :].partition("\n\n")[0]
    (_, *names), _, *rows = (re.findall(r"`([^`]+)`", line) for line in table.splitlines())
    assert [row[0] for row in rows] == [*FAMILIES, "module:Class"]
    for detector, *values in rows:
        assert parse_pairs(map("{}={}".format, names, values)) == Settings(detector=detector).get_values(*names)


def test_load_settings_prefers_the_preset_to_family_defaults():
    settings = load_settings("cooccurrence", overrides={"detector": "ssd", "backbone": None})
    assert (settings.rho_co, settings.folds, settings.backbone) == (0.3, 0, Settings(detector="ssd").backbone)


@pytest.mark.parametrize(("old", "new"), [("dinov2", "retinanet"), ("yolov2", "dinov2"), ("ssd", "ssd")])
def test_load_settings_drops_the_defaults_of_another_family(tmp_path, old, new):
    changed = {"steps": 7, "beta": 2}
    (tmp_path / "settings.yaml").write_text(Settings(detector=old, **changed).to_yaml())
    assert load_settings(config=tmp_path / "settings.yaml") == Settings(detector=old, **changed)
    assert load_settings("default", tmp_path / "settings.yaml", {"detector": new}) == Settings(detector=new, **changed)

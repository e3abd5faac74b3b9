import subprocess
import sys

import pytest

import gramsld_ray


@pytest.mark.parametrize("arguments", [["-c", "from gramsld_ray import GramsldError"], ["-m", "gramsld_ray", "--help"]])
def test_import_loads_no_heavy_library(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "gramsld_ray" in modules and not modules & {"numpy", "ray", "torch"}


def test_getattr_resolves_each_public_name():
    assert {"GramsldError", "label"} < set(gramsld_ray.__all__)
    assert [getattr(gramsld_ray, name).__name__ for name in gramsld_ray.__all__] == gramsld_ray.__all__
    assert not hasattr(gramsld_ray, "missing")

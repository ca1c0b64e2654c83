"""The selection of modules whose code identifies a run or a cached stage."""

from pathlib import Path

import pytest

import svcil_jax
from svcil_jax.runtime import digest

PACKAGE_DIRECTORY = Path(svcil_jax.__file__).parent


@pytest.mark.parametrize("path", digest._EXCLUDED_PATHS + digest._INCLUDED_PATHS)
def test_code_digest_rules_name_existing_source(path):
    # A moved package can leave a directory that contains only __pycache__.
    source_path = f"{path}__init__.py" if path.endswith("/") else path
    assert (PACKAGE_DIRECTORY / source_path).is_file()


def test_code_digests_cover_every_package_except_the_interfaces():
    packages = {path.parent.name for path in PACKAGE_DIRECTORY.glob("*/__init__.py")}
    actual = {name.split("/")[0] for name in digest.compute_code_digests() if "/" in name}
    assert actual == packages - {"cli", "reporting", "serving"}


def test_code_digests_cover_only_evaluation_within_experiment():
    names = [name for name in digest.compute_code_digests() if name.startswith("experiment/")]
    assert {name.split("/")[1] for name in names} == {"evaluation"}

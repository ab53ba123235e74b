"""The archive that goes to the executors."""

import subprocess
import sys

import pytest

from spark_dl_ml._cluster.versions import write_archive
from tests.pages import ROOT

COPY = """
import pathlib, sys
from spark_dl_ml._cluster import versions
print(versions.__file__)
versions.copy_source(pathlib.Path(sys.argv[1]))
"""


@pytest.mark.parametrize("is_installed", [True, False])
def test_it_serves_only_where_none_is_installed_and_can_be_copied_on(tmp_path, is_installed):
    archive = write_archive(tmp_path)
    # Without `site`, no editable install is seen.
    libraries = [each for each in sys.path if each.endswith("site-packages")]
    path = [archive, *libraries, *[str(ROOT)] * is_installed]
    command = [sys.executable, "-S", "-B", "-c", COPY, "copy"]
    found = subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": ":".join(path)})
    assert found.decode().startswith(str(ROOT) if is_installed else archive)
    copied, original = (
        {file.relative_to(root): file.read_bytes() for file in root.glob("spark_dl_ml/**/*.py")}
        for root in (tmp_path / "copy", ROOT)
    )
    assert copied == original

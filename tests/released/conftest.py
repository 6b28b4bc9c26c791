import shutil
from pathlib import Path

import pytest


@pytest.fixture
def folders(tmp_path):
    """What `tests.released.folders` wrote with the release `062fd6d`, unpacked afresh."""
    shutil.unpack_archive(Path(__file__).with_name("062fd6d-folders.zip"), tmp_path)
    return tmp_path

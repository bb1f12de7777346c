import shutil

import pytest

from tests.report.chromium import Chromium


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    started = Chromium(program, tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture
def browser(chromium):
    """A test fails if its page had an error or asked for anything."""
    yield chromium
    assert chromium.troubles() == []

import pytest

from tests.recorder.upstream import scripted_upstream


@pytest.fixture
def upstream():
    with scripted_upstream() as server:
        yield server

import pytest

from tests.rigs.subjects import ALL, subject_named


@pytest.fixture(params=ALL)
def subject(request, tmp_path_factory):
    return subject_named(request.param, tmp_path_factory.getbasetemp())

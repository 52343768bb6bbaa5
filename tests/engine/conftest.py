import functools

import pytest

from tests.engine import models


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(
        lambda architecture: models.save(architecture, tmp_path_factory.mktemp(architecture))
    )

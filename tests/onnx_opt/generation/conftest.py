import functools

import pytest

from models.exports import write_export


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """The folder of one of the seeded exports, which tests must leave as it is."""

    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        write_export(name, path)
        return path

    return folder

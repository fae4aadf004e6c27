import os
from pathlib import Path

import pytest
from hypothesis import settings

from oodbench.plugin import registry

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads: results depend on the thread count

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OODBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """Return a function that gives a path under $OODBENCH_DATA, or skips the test."""

    def find(relative):
        root = os.environ.get("OODBENCH_DATA")
        if not root or not (Path(root) / relative).exists():
            pytest.skip(f"needs {relative} under $OODBENCH_DATA")
        return Path(root) / relative

    return find


@pytest.fixture(autouse=True)
def _forget_plugin_files():
    yield
    if registry.catalogue().files:
        registry.catalogue.cache_clear()

import pytest
from text import miniatures


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return miniatures.save_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def wilds(tmp_path_factory):
    raw = tmp_path_factory.mktemp("wilds")
    miniatures.amazon(raw)
    miniatures.civilcomments(raw)
    return raw

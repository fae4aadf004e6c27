import re
import textwrap

import pytest
from harness import write_spec
from typer.testing import CliRunner

from oodbench.cli import app
from oodbench.plugin import registry, versions
from oodbench.spec import TrialSpec, load_study
from oodbench.spec.describe import describe
from oodbench.util import stalls
from oodbench.util.errors import UserError

HOOK = """
from oodbench import hookimpl
from oodbench.api import Algorithm, Optimizer

@hookimpl
def oodbench_algorithms({arguments}):
    return {{"{name}": __name__ + ":Method"}}
"""
METHOD = "class Method(Algorithm):\n    def fit(self, run, data): ...\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that lays a package out as pip would."""
    monkeypatch.syspath_prepend(tmp_path)

    def lay_out(package, body=METHOD, name="mine", arguments=""):
        module = f"{package}_{tmp_path.name}"
        source = HOOK.format(name=name, arguments=arguments) + textwrap.dedent(body)
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[oodbench]\n{package} = {module}\n")
        registry.catalogue.cache_clear()

    yield lay_out
    registry.catalogue.cache_clear()


def test_an_installed_package_adds_a_plugin(install):
    install("extra")

    assert registry.load("algorithm", "mine").__name__ == "Method"
    assert "from extra" in describe("mine")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"body": "import no_such_module"}, "broken failed to load.*no_such_module"),
        ({"body": "raise SystemExit(2)"}, "broken failed to load: SystemExit: 2"),
        ({"arguments": "config"}, "broken failed to load.*config"),
        ({"body": ""}, "package broken failed to import"),
        ({"body": "class Method(Algorithm): ..."}, "package broken does not define fit"),
        ({"body": "class Method(Optimizer): ..."}, "package broken must subclass .*Algorithm"),
        ({"body": METHOD.replace(", data", "")}, r"broken must define fit\(self, run, data\)"),
    ],
)
def test_a_broken_package_is_named_and_the_others_still_work(install, fault, message):
    install("broken", **fault)
    install("sound", name="other")

    with pytest.raises(UserError, match=message):
        registry.load("algorithm", "mine")
    assert registry.load("algorithm", "other").__name__ == "Method"
    assert registry.load("algorithm", "erm").__name__ == "ERM"


def test_a_built_in_keeps_its_name(install):
    install("aaa", name="erm")

    assert registry.load("algorithm", "erm").__name__ == "ERM"
    assert 'aaa adds the algorithm "erm"' in registry.catalogue().problems[0]


def test_a_users_plugin_keeps_its_name_when_a_later_built_in_takes_it(install):
    install("extra", name="dann")

    listing = CliRunner().invoke(app, ["plugins"]).stdout

    assert registry.load("algorithm", "dann").__name__ == "Method"
    assert registry.load("algorithm", "oodbench-dann").__name__ == "DANN"
    assert re.search(r"dann +extra +\(keeps its name; the built-in one is oodbench-dann", listing)
    assert registry.catalogue().problems == []


def test_a_built_in_gets_its_name_back_from_a_file_that_drops_it(tmp_path):
    for name, expected in (("dann", "Method"), ("mine", "DANN")):
        (tmp_path / "mine.py").write_text(HOOK.format(name=name, arguments="") + METHOD)
        registry.add_file(tmp_path / "mine.py")

        assert registry.load("algorithm", "dann").__name__ == expected


def test_a_plugin_that_is_slow_to_load_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stalls, "PATIENCE_SECONDS", 0.01)
    source = HOOK.format(name="mine", arguments="") + METHOD + "import time; time.sleep(0.3)"
    (tmp_path / "mine.py").write_text(source)

    registry.add_file(tmp_path / "mine.py")

    assert "mine.py, while loading, has been silent" in capsys.readouterr().err


def test_a_name_that_two_packages_claim_is_refused(install):
    install("one")
    install("two")

    with pytest.raises(UserError, match=r"two adds .* that one has taken"):
        registry.load("algorithm", "mine")


def test_a_plugin_file_is_read_again_once_edited(tmp_path):
    path = tmp_path / "mine.py"
    for doc in ("First.", "Second one."):
        path.write_text(HOOK.format(name="mine", arguments="") + METHOD + f"    __doc__ = {doc!r}")
        registry.add_file(path)

        assert registry.load("algorithm", "mine").__doc__ == doc


def test_show_gives_defaults_ranges_and_protocols():
    assert "lr = 0.001  (searched: 0.0001 to 0.1, log)" in describe("adam")
    assert "- fine-tuning: 1e-06 to 0.001, log, default 5e-05" in describe("adam")
    assert "anneal = 500  (searched: 1 to 0.5 × steps, log)" in describe("irm")
    assert 'test = "-90%"' in describe("colored-mnist")


def test_a_package_installed_in_place_has_a_version_for_each_edit(install, tmp_path):
    install("extra")
    (tmp_path / "extra-1.0.dist-info/direct_url.json").write_text(
        '{"dir_info": {"editable": true}}'
    )
    names = {"dataset": "sem", "model": "mlp", "optimizer": "sgd", "algorithm": "mine"}
    params = {kind: {"name": name} for kind, name in names.items()}
    trial, seen = TrialSpec.from_params(params | {"train": {}}), []
    for _ in range(2):
        versions._installed.cache_clear()
        seen.append(versions.editable(trial.plugins))
        [module] = tmp_path.glob("*.py")
        module.write_text(module.read_text() + "# edited\n")

    assert "extra" in seen[0]
    assert versions.is_edit(seen[0]["extra"], seen[1]["extra"])
    assert not versions.is_edit("1.0", seen[1]["extra"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@hookimpl", "", "adds no plugin"),
        ("@hookimpl", "import sys; sys.exit()\n@hookimpl", "line 5, failed to load: SystemExit"),
        ("    def fit", "    x: float = nothing\n    def fit", "line 9, failed to load: NameError"),
        ("    def fit", "    x: float = Search(1, 3)\n    def fit", r"declare x: Annotated"),
        ("    def fit", "    x = Search(0, 3, log=True)\n    def fit", "low end above 0"),
        ("    def fit", "    def __init__(self, x=1): ...\n    def fit", "defines __init__"),
    ],
)
def test_a_newcomers_mistake_in_a_plugin_file_is_named(tmp_path, old, new, message):
    source = HOOK.format(name="mine", arguments="").replace("Optimizer", "Search") + METHOD
    (tmp_path / "mine.py").write_text(source.replace(old, new))

    with pytest.raises(UserError, match=message):  # noqa: PT012
        registry.add_file(tmp_path / "mine.py")
        registry.load("algorithm", "mine")


def test_a_later_study_gets_the_built_in_whose_name_an_earlier_ones_file_took(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from oodbench.api import Algorithm, hookimpl\n"
        "class Mine(Algorithm):\n"
        "    def fit(self, run, data): ...\n"
        "oodbench_algorithms = hookimpl(lambda: {'dann': __name__ + ':Mine'})\n"
    )
    spec = 'datasets = [{ name = "rotated-digits" }]\nalgorithms = [{ name = "dann" }]'

    packages = []
    for text in (f'plugins = ["mine.py"]\n{spec}', spec):
        load_study(write_spec(tmp_path, text))
        packages.append(registry.find("algorithm", "dann").package)

    assert packages == ["mine.py", "oodbench"]

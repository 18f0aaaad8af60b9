"""The docs' code and the examples run, and the package keeps its shape."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot
import pytest

import mlefit as ml

matplotlib.use("Agg")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = {
    "maxima.py": ["--count", "1", "frequency", "three_parameter_weibull"],
    "benchmark.py": ["formula", "many_fits", "small", "--scale", "0.003"],
    "interval_coverage.py": ["--sets", "5"],
    "false_alarms.py": ["gamma", "logit", "--fits", "5"],
    "large_data.py": ["wide", "--scale", "0.01"],
}
LAYERS = """
    _errors _base _progress _threads _model special _data distributions _blocks _trace _backend
    _likelihood _climb optimizers _verdict _solve _result _display _inference _api __init__
""".split()  # noqa: SIM905


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    matplotlib.pyplot.close("all")


@pytest.mark.usefixtures("scratch")
@pytest.mark.filterwarnings("ignore::mlefit.FitWarning")
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, capsys):
    exec(compile(code_of(page), str(page), "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda s: s.name)
def test_an_example_runs(script, monkeypatch, capsys):
    arguments = [str(script), *SMALL.get(script.name, [])]
    if script.name in ("benchmark.py", "large_data.py"):  # these set up processes of their own
        assert subprocess.check_output([sys.executable, *arguments])
        return
    monkeypatch.setattr(sys, "argv", arguments)
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([\w./-]+\.\w+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text()
    names = [*ml.__all__, *(name for name in dir(ml.Fit) if not name.startswith("_"))]
    assert [name for name in names if not re.search(rf"`(ml\.|Fit\.)?{name}\b", text)] == []


def test_imports_point_one_way():
    package = Path(ml.__file__).parent
    for path in package.rglob("*.py"):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mlefit."):
                target = node.module.split(".")[1]
                assert LAYERS.index(target) <= LAYERS.index(layer), (path, node.module)
                general = node.module in ("mlefit._blocks.completion", "mlefit._blocks.outcomes")
                if target in ("distributions", "_blocks") and not general:
                    assert layer in ("distributions", "_blocks", "__init__"), (path, node.module)


def test_slow_and_optional_packages_wait_until_they_are_used():
    code = """
import sys, mlefit as ml
print(ml.fit(ml.distributions.normal, [1, 2, 4]), file=sys.stderr)
print(*{"dask", "formulaic", "matplotlib", "optax", "pandas", "scipy.optimize"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""

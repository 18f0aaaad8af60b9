"""The docs' code and the examples print what the docs say, and the package keeps its shape."""

import ast
import doctest
import re
import runpy
import subprocess
import sys
from decimal import Decimal
from inspect import isfunction
from pathlib import Path

import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot
import pytest

import mlefit as ml

matplotlib.use("Agg")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.name != "nist.py"]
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


NUMBER = re.compile(r"(?<![\w.])\d[\d,]*(?<!,)(?:\.\d+)?(?:e[-+]?\d+)?")


def blocks_of(page):
    """Each piece of code, with what the page says that it prints."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    for code, shown in re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE):
        yield code, " ".join([shown, *re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE)])


def unprinted(claims, output):
    """The claimed numbers that no printed one rounds to, whatever its sign."""
    printed = [float(number.replace(",", "")) for number in NUMBER.findall(output)]

    def holds(claim):
        number = Decimal(claim.replace(",", ""))
        half = 0.501 * 10.0 ** number.as_tuple().exponent
        return any(abs(value - float(number)) <= half for value in printed)

    return [claim for claim in claims if not holds(claim)]


def claims_about(script):
    """The results in a worked example's section: decimals, and whole numbers of three digits."""
    page = (ROOT / "docs" / "examples.md").read_text()
    section = re.search(rf"`python examples/{script.name}`(.*?)(^Data:|^## |\Z)", page, re.S | re.M)
    text = re.sub(r"!\[.*|\d+%|\d+-year", "", section[1]) if section else ""
    return [number for number in NUMBER.findall(text) if "." in number or len(number) >= 3]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    matplotlib.pyplot.close("all")


@pytest.mark.usefixtures("scratch")
@pytest.mark.filterwarnings("ignore::mlefit.FitWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(blocks_of(p))], ids=lambda page: page.name
)
def test_the_code_on_a_page_prints_what_it_says(page, capsys):
    scope = {"__name__": "__main__"}
    for code, claimed in blocks_of(page):
        exec(compile(code, str(page), "exec"), scope)
        output = capsys.readouterr().out
        assert bool(output) == ("print(" in code)
        assert unprinted(NUMBER.findall(claimed), output) == [], output


@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_an_example_prints_what_the_docs_say(script, monkeypatch, capsys):
    arguments = [str(script), *SMALL.get(script.name, [])]
    if script.name in ("benchmark.py", "large_data.py"):  # these set up processes of their own
        assert subprocess.check_output([sys.executable, *arguments])
        return
    monkeypatch.setattr(sys, "argv", arguments)
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    assert output and unprinted(claims_about(script), output) == [], output


def test_the_nist_script_reads_a_problem():
    text = """
Model:
  y = b1 + b2*log[x]  +  e

  b1 =   1   5    1.5000000000E+00  1E-01
  b2 =   9   3    2.0000000000E+00  1E-01
Data:  y     x
       1     1
       2     1
       3     2.718281828459045
       4     2.718281828459045
"""
    correct_digits = runpy.run_path(str(ROOT / "examples" / "nist.py"))["correct_digits"]
    assert [digits > 8 and ok for digits, ok in correct_digits(text)] == [True, True]
    with pytest.raises(ValueError, match="more than arithmetic"):
        list(correct_digits(text.replace("log[x]", "x.real")))


def test_the_examples_in_docstrings():
    modules = [module for name, module in sys.modules.items() if name.startswith("mlefit._")]
    owners = [ml.Fit.__dict__.values(), *(vars(module).values() for module in modules)]
    texts = {item.__doc__: item.__name__ for own in owners for item in own if isfunction(item)}
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for text, name in texts.items():
        runner.run(parser.get_doctest(text or "", {"ml": ml, "jnp": jnp}, name, None, None))
    failed, attempted = runner.summarize()
    assert attempted > 40 and not failed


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

import inspect
import re
import sys
import tomllib
from pathlib import Path

import pytest

import embrax as ex
from embrax import nn

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- needs: hub -->\n+)?```python\n(.*?)```", re.DOTALL)


def blocks(page):
    """Each code block, at its own line numbers, and whether it needs PyTorch or a download."""
    text = page.read_text()
    return [
        ("\n" * text.count("\n", 0, x.start(2)) + x[2], bool(x[1])) for x in BLOCK.finditer(text)
    ]


def run(page, with_hub):
    namespace = {"__name__": __name__}
    for code, needs_hub in blocks(page):
        if with_hub or not needs_hub:
            exec(compile(code, page, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.stem)
def test_the_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, with_hub=False)


def test_the_requirements_are_what_the_source_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    offered = "hub", "notebook", "onnx", "orbax", "plot", "tensorboard", "torch", "transformers"
    extras = [
        x
        for name in offered
        for x in project["optional-dependencies"][name]
        if not x.startswith("embrax")
    ]
    declared = {
        re.fullmatch(r"(\w+)[\w[\]-]*>=[\d.]+", x)[1] for x in project["dependencies"] + extras
    }
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    named = re.findall(
        r'^ *(?:import (\w+)\b(?! \w{3})|from (\w+)[\w.]* import )|import_extra\("(\w+)',
        source,
        re.M,
    )
    imported = set(map("".join, named)) - sys.stdlib_module_names - {"embrax"}
    assert imported == declared - {"jaxlib"}


def test_links_lead_to_files_and_headings_that_exist():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            text = target.read_text().lower() if anchor else ""
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {name}#{anchor}"


def test_every_public_name_is_in_the_reference_and_has_a_docstring():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in ex.__all__ if f"`{name}`" not in reference] == []
    public = [*(getattr(ex, name) for name in ex.__all__), *filter(callable, vars(nn).values())]
    assert [x for x in public if not inspect.getdoc(x)] == []

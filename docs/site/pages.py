"""MkDocs hooks that add the site's pages from outside `docs/`, and those of the reference.

The Markdown links to files as they lie in the repository, so that it can be read there too.
"""

import inspect
import os
import pkgutil
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"(?<=\]\()(?!http|#)[^)#\s]+(?=[)#])")
CODE = re.compile(r"(```.*?```|`[^`\n]*`)", re.DOTALL)
MODULES = "", ".nn", ".nn.functional", ".nn.init", ".nn.utils", ".models", ".metrics", ".callbacks"
_sources = {}


def page_of(path):
    """Where a file of the repository is among the site's pages."""
    name = path.relative_to(ROOT).as_posix()
    if name.startswith("docs/") or path.parent == ROOT:
        return "index.md" if name == "README.md" else name.removeprefix("docs/")
    return f"repository/{name.removesuffix('.md')}.md"


def with_links(markdown, replace):
    parts = CODE.split(markdown)
    return "".join(x if index % 2 else LINK.sub(replace, x) for index, x in enumerate(parts))


def reference(name):
    module = pkgutil.resolve_name(name)
    own = [
        key for key, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
    ]
    items = (getattr(module, key) for key in getattr(module, "__all__", own) if key[0] != "_")
    paths = (
        f"{x.__module__}.{x.__name__}" for x in items if inspect.isclass(x) or inspect.isfunction(x)
    )
    return "\n\n".join([f"# {name}", *(f"::: {path}" for path in dict.fromkeys(paths))])


def on_files(files, config):
    _sources.clear()
    _sources.update({page_of(x): x for x in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))})
    for path in list(_sources.values()):
        for link in LINK.findall(CODE.sub("", path.read_text())):
            target = (path.parent / link).resolve()
            _sources.setdefault(page_of(target), target)
    for page, path in _sources.items():
        if not path.is_relative_to(ROOT / "docs"):
            text = path.read_text()
            text = text if path.suffix == ".md" else f"# {path.name}\n\n```python\n{text}```\n"
            files.append(File.generated(config, page, content=text))
    for name in (f"embrax{x}" for x in (*MODULES, ".testing")):
        files.append(File.generated(config, f"reference/{name}.md", content=reference(name)))
    return files


def on_page_markdown(markdown, page, **_):
    if (source := _sources.get(page.file.src_uri)) is None:
        return markdown

    def relative(link):
        target = page_of((source.parent / link[0]).resolve())
        return os.path.relpath(target, os.path.dirname(page.file.src_uri) or ".")

    return with_links(markdown, relative)

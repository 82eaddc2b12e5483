"""The manual's snippets run, its links lead somewhere, and its signatures are the code's."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import torchmtl
from torchmtl import risk
from torchmtl.transfer import baselines

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
INTERNAL = {"asked"}  # members for other parts of the package


def text(name):
    return PAGES[name].read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def signature(function):
    """As the API page writes it: without `self` and annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return function.__name__ + str(inspect.Signature(bare)).replace("'", '"')


@pytest.mark.parametrize("name", [name for name in PAGES if SNIPPET.search(text(name))])
def test_snippets_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = text(name), {"__name__": "__main__"}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for snippet in SNIPPET.finditer(page):
            lines_before = "\n" * page.count("\n", 0, snippet.start(1))  # so that a traceback shows the page's line
            exec(compile(lines_before + snippet[1], PAGES[name], "exec"), names)


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    page = PAGES[name]
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in text("README.md")]


def test_the_api_page_has_every_public_name_and_signature():
    public = [getattr(module, name) for module in (torchmtl, risk) for name in module.__all__]
    public += [kind for kind in vars(baselines).values() if getattr(kind, "__module__", "") == baselines.__name__]
    wanted = set()
    for thing in public:
        if thing is torchmtl.NotFittedError or thing.__name__.startswith("_"):
            continue
        wanted.add(signature(thing))
        if hasattr(thing, "fit"):
            members = {
                name: member
                for name, member in vars(thing).items()
                if name[0] != "_" and not hasattr(torch.nn.Module, name) and name not in INTERNAL
            }
            wanted |= {signature(member) for member in members.values() if callable(member)}
            wanted |= {name for name, member in members.items() if isinstance(member, property)}
    page = " ".join(text("api.md").split())  # a long signature runs over lines
    assert not sorted(entry for entry in wanted if f"`{entry}`" not in page)

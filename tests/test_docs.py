"""The manual's examples run, its links and source paths exist, and its generated reference is current."""

import re

import pytest

from tests.support import ROOT, run_python
from tools import reference_docs

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
EXAMPLES = {
    page: code
    for page, text in PAGES.items()
    if (code := "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)))
}
SOURCE_DIRECTORIES = ("nnrt", "tests", "tools", "benchmarks", "examples")


def remove_code_blocks(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of a page."""
    headings = re.findall(r"^#+ (.*)", remove_code_blocks(path.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", EXAMPLES)
def test_python_blocks_run_in_order_in_an_empty_directory(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(EXAMPLES[page])
    assert run_python("import runpy; runpy.run_path('page.py', run_name='__main__'); print('done')").endswith("done")


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    broken_links = []
    prose = re.sub(r"`[^`\n]*`", "", remove_code_blocks(PAGES[page]))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        file_name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file_name if file_name else ROOT / page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


@pytest.mark.parametrize("page", PAGES)
def test_source_paths_exist(page):
    """A path is relative to the repository's root. Any other source file in backticks must end some source path."""
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(SOURCE_DIRECTORIES)})/[\w/.*]*[\w*/]", PAGES[page])
    missing_paths = [path for path in paths if not any(ROOT.glob(path))]
    for name in re.findall(r"`([\w/]+\.(?:py|pyx|pxd|h))`", PAGES[page]):
        is_found = (ROOT / name).exists() or any(any(ROOT.glob(f"{top}/**/{name}")) for top in SOURCE_DIRECTORIES)
        if not is_found and name != "NeuralNetworksTypes.h":  # Android's header.
            missing_paths.append(name)
    assert missing_paths == []


def test_readme_links_to_every_page():
    assert [page for page in PAGES if page.startswith("docs/") and f"({page})" not in PAGES["README.md"]] == []


def test_reference_is_current():
    # A new process has none of the operations that other tests define.
    code = """
        from tools.reference_docs import REFERENCE_DIRECTORY, generate_pages
        stored = {path.name: path.read_text() for path in REFERENCE_DIRECTORY.iterdir()}
        print(sorted({name for name, _ in stored.items() ^ generate_pages().items()}))
    """
    assert run_python(code, PYTHONPATH=str(ROOT)) == "[]", "run `make docs`"


def test_environment_table_matches_the_source():
    paths = [
        ROOT / "setup.py",
        *(path for top in SOURCE_DIRECTORIES for suffix in ("py", "pyx") for path in (ROOT / top).rglob(f"*.{suffix}")),
    ]
    paths.remove(ROOT / "tools/reference_docs.py")
    used_names = {name for path in paths for name in re.findall(r"\bNNRT_[A-Z_]+", path.read_text())}
    documented_names = {name for table in reference_docs.ENVIRONMENT_VARIABLES.values() for name in table}
    assert used_names == documented_names - {"TMPDIR"}

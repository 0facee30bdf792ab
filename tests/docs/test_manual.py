"""The docs' Python examples run, and their links lead somewhere."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): MarkdownIt("js-default").parse(path.read_text(encoding="utf-8"))
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
PICKS_THE_GPU = "torch.cuda.is_available()"
OPTIONAL_PACKAGES = {"diffusers", "peft", "tensordict", "torchrl", "torchvision", "transformers"}


def examples(page):
    """Blank lines come first, so that a traceback gives the page's own line numbers."""
    fences = (token for token in PAGES[page] if token.type == "fence" and token.info == "python")
    return ["\n" * (fence.map[0] + 1) + fence.content for fence in fences]


def pages_and_devices():
    for page in filter(examples, PAGES):
        yield pytest.param(page, False, marks=() if page == "README.md" else pytest.mark.any_torch)
        if any(PICKS_THE_GPU in example for example in examples(page)):
            yield pytest.param(page, True, marks=pytest.mark.gpu)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize(("page", "on_gpu"), list(pages_and_devices()))
def test_a_pages_examples_run_in_order(page, on_gpu):
    names = {"__name__": "__main__"}
    torch.manual_seed(0)
    for example in examples(page):
        try:
            exec(compile(example.replace(PICKS_THE_GPU, str(on_gpu)), ROOT / page, "exec"), names)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL_PACKAGES:
                raise
            pytest.skip(f"{error.name} is not installed")


def inline_tokens(page):
    return [child for token in PAGES[page] for child in token.children or ()]


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in inline_tokens(page))
    for link in map(urlsplit, filter(None, targets)):
        if not link.scheme:
            file = (ROOT / page).parent / link.path if link.path else ROOT / page
            yield str(file.resolve().relative_to(ROOT.resolve())), link.fragment


def anchors(page):
    """As GitHub makes them."""
    tokens = PAGES[page]
    titles = (tokens[i + 1].content for i, x in enumerate(tokens) if x.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_to_a_heading_in_it(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not (ROOT / file).exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@pytest.mark.parametrize("page", PAGES)
def test_paths_that_a_page_names_exist(page):
    spans = (token.content for token in inline_tokens(page) if token.type == "code_inline")
    folders = "bindings|cmake|docs|examples|include|python|src|tests|tools"
    paths = [span for span in spans if re.fullmatch(rf"({folders})/[\w./-]*", span)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_page_is_linked_from_the_readme_or_the_architecture():
    indices = "README.md", "docs/internals/architecture.md"
    assert PAGES.keys() - {file for page in indices for file, _ in links(page)} == {"README.md"}

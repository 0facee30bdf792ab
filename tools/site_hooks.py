"""MkDocs hooks, so that the same Markdown reads well in the repository and on the site."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# Pages of the site whose source lies outside docs/.
ROOT_PAGES = {"index.md": ROOT / "README.md", "CHANGELOG.md": ROOT / "CHANGELOG.md"}
RELATIVE_LINK = re.compile(r"\[([^\[\]]*)\]\((?!\w+:)([^)#\s]+)(#[^)]*)?\)")
TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, source in ROOT_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(source)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    place = DOCS / page.file.src_uri
    source = ROOT_PAGES.get(page.file.src_uri, place)
    places = {path: DOCS / name for name, path in ROOT_PAGES.items()}

    def relink(link: re.Match[str]) -> str:
        text, path, anchor = link.groups(default="")
        target = (source.parent / path).resolve()
        target = places.get(target, target)
        if target.exists() and not target.is_relative_to(DOCS):
            return text  # The site does not hold the project's source files.
        return f"[{text}]({os.path.relpath(target, place.parent)}{anchor})"

    # GitHub needs a bar in a table's code span to be escaped, and MkDocs would show the backslash.
    markdown = TABLE_ROW.sub(lambda row: row[0].replace(r"\|", "|"), markdown)
    return RELATIVE_LINK.sub(relink, markdown)

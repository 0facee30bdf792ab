"""Figures and tables as Markdown."""

import textwrap

TIMES = "\N{MULTIPLICATION SIGN}"


class Missing(Exception):
    """The run has no right result of torchkeel's for something that the docs show."""


def need(value):
    if value is None:
        raise Missing
    return value


def number(value, digits):
    return "none" if value is None else f"{value:,.{digits}f}"


def ratio(value, digits=2):
    return "none" if value is None else f"{value:.{digits}f}{TIMES}"


def bold(text):
    return f"**{text}**"


def row(cells):
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def table(headings, rows):
    return "\n".join([row(headings), "|" + "---|" * len(headings), *map(row, rows)])


def paragraph(text):
    return textwrap.fill(text, 110, break_long_words=False, break_on_hyphens=False)


def join(*blocks):
    return "\n\n".join(blocks)


def listed(words):
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last

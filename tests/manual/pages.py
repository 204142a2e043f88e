"""Parsing of the manual's pages as GitHub-flavored Markdown."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [path.relative_to(ROOT).as_posix() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]


@dataclass(frozen=True)
class CodeBlock:
    language: str
    code: str
    location: str


@cache
def _parse_page(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def list_code_blocks(page):
    """Return the fenced and indented blocks. An indented block has an empty language."""
    block_tokens = [token for token in _parse_page(page) if token.type in ("fence", "code_block")]
    return [CodeBlock(token.info.strip(), token.content, f"{page}:{token.map[0] + 1}") for token in block_tokens]


def list_inline_tokens(page, *kinds):
    return [child for token in _parse_page(page) for child in token.children or () if child.type in kinds]


def list_anchors(page):
    tokens = _parse_page(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

"""Static checks of the manual: links, data blocks and inline commands."""

import json
import re
import tomllib

import pytest
import yaml

from seqaudit.cli.main import parse_arguments
from seqaudit.operations.audit.spec import Policy
from seqaudit.operations.extract.plan import ExtractionPolicy
from tests.manual.pages import PAGES, ROOT, list_anchors, list_code_blocks, list_inline_tokens


def list_links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in list_inline_tokens(page, "link_open", "image")]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for link in list_links(page):
        if not link.startswith("https://"):
            file, _, anchor = link.partition("#")
            target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in list_anchors(target), link


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {"README.md"} <= set(list_links("README.md"))


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_run_or_parsed(page):
    for block in list_code_blocks(page):
        match block.language:
            case "toml":
                (ExtractionPolicy if "max_extraction" in block.code else Policy).parse(tomllib.loads(block.code))
            case "json":
                json.loads(block.code)
            case "yaml":
                yaml.safe_load(block.code)
            case "text":
                assert not re.search(r"^(\$ )?seqaudit ", block.code, re.MULTILINE), f"{block.location}: mark it sh"
            case other:
                assert other in ("sh", "python"), f"{block.location}: give it a language that a test handles"


@pytest.mark.parametrize("page", PAGES)
def test_inline_commands_use_only_existing_flags(page, capsys):
    for words in (token.content.split() for token in list_inline_tokens(page, "code_inline")):
        if words[0] == "seqaudit" and len(words) > 1:
            command = words[1:3] if words[1] in ("keys", "datasets") else words[1:2]
            with pytest.raises(SystemExit, match="0"):
                parse_arguments([*command, "--help"])
            flags = re.findall(r"--[\w-]+", capsys.readouterr().out)
            assert {word for word in words if word.startswith("--")} <= set(flags), words

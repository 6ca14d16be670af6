"""The manual's links lead somewhere, and its commands have only flags that exist."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from rapidmoe.launch.cli import launch, rapidmoe

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
COMMAND = re.compile(r"(?<![\w-])rapidmoe(?:-launch| (?P<subcommand>cache \w+|\w+))(?P<arguments>[^#|\n]*)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page):
    for block in MarkdownIt().enable("table").parse(page.read_text()):
        yield block
        yield from block.children or []


def anchors(page):
    """Spells them as GitHub does."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for token in tokens(page):
        link = token.attrGet("href") or token.attrGet("src")
        if link and "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


@each_page
def test_every_flag_in_a_command_exists(page):
    scripts = [token.content for token in tokens(page) if token.type == "code_inline" or token.info == "sh"]
    for match in COMMAND.finditer("\n".join(scripts).replace("\\\n", "")):
        command = rapidmoe if match["subcommand"] else launch
        for name in (match["subcommand"] or "").split():
            command = command.commands[name]
        flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert set(re.findall(r"--[a-z][\w-]*", match["arguments"])) <= {*flags, "--help"}, match[0]

"""Extract the examples from the documentation pages."""

import re
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[2]


class CodeBlock(NamedTuple):
    language: str
    text: str


def read_example_blocks(page):
    """Return the code blocks of `page` that precede its section "With your own data"."""
    text = (REPOSITORY_ROOT / page).read_text().split("\n## With your own data")[0]
    return [CodeBlock(*groups) for groups in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)]


def split_commands(block):
    return block.text.replace("\\\n", " ").splitlines()

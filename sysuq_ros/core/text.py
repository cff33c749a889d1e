"""Escaping of names from users' files, so that they stay text in a terminal, in XML and in Markdown."""

import re

# Control characters other than tab and newline, directional overrides, and the code points that XML forbids.
CONTROL_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*_\[\]<>|&~#$!]")
# GitHub and GitLab find mentions, references, emoji and links even in escaped text. These are the positions after
# their first characters.
AUTOLINK_PATTERN = re.compile(r'(?<=@)|(?<=[#!:%~$&])(?=[\w"/+-]|\\_)|(?<=www)(?=\.)', re.IGNORECASE)


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text` with its Python escape sequence."""
    return CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_markdown(text: str) -> str:
    """Return `text` as one line that renders literally."""
    escaped = MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", escape_control_characters(" ".join(text.split())))
    return AUTOLINK_PATTERN.sub("\N{ZERO WIDTH SPACE}", escaped)

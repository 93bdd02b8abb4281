"""Escape user-supplied text for spreadsheets, LaTeX, Markdown and terminals."""

import re

# Matches a cell that a spreadsheet would evaluate as a formula: it starts with -, =, + or @ and is
# not a number. CSV output prefixes such a cell with an apostrophe. The pattern also matches after
# leading apostrophes, so that `unescape_formula` can always remove exactly one.
FORMULA_PATTERN = re.compile(r"'*(?![-+]?\d+(\.\d+)?$)\s*[-=+@]")
_LATEX_ESCAPES = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def to_printable(text: object) -> str:
    """Convert `text` to a string in which each control character is replaced with a space."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))


def escape_latex(text: object) -> str:
    """Escape the special characters of LaTeX."""
    return to_printable(text).translate(str.maketrans(_LATEX_ESCAPES))


def escape_markdown(text: object) -> str:
    """Escape HTML tags and entities, and the inline syntax of Markdown."""
    escaped = to_printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", escaped)


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that escapes a spreadsheet formula, if `cell` has one."""
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell) else cell

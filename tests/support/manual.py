"""Reads the examples and links out of the README and the docs."""

import re
import shlex

from markdown_it import MarkdownIt

from support.samples import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

# At the start of a line: perhaps a prompt, variables or a launcher, and then a lowercase command.
_COMMAND = re.compile(
    r"^ *(?:\$ |Explore: )?(?:\w+=\S+ )*(?:(?:exec|srun)(?: -\S+)* )?rankscope +((?:--)?[a-z].*)",
    re.MULTILINE,
)


def tokens(page):
    """With those inside paragraphs, headings and tables."""
    for token in MarkdownIt().enable("table").parse(page.read_text()):
        yield token
        yield from token.children or ()


def blocks(page, *languages):
    fences = (one for one in tokens(page) if one.type in ("fence", "code_block"))
    return [one.content for one in fences if one.info.strip() in languages]


def command_lines(text):
    """The words after `rankscope` on each line that calls it, up to a pipe or a remark."""
    lines = _COMMAND.findall(re.sub(r" *\\\n *", " ", text))
    return [shlex.split(re.split(r" {2,}| [|>#&]", line)[0]) for line in lines]


def table_rows(page, first_heading):
    """The cells of every table whose first column has that heading."""
    tables = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", page.read_text(), re.M)
    rows = "".join(tables).splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]

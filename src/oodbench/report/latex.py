"""A table as LaTeX floats that need no package, and use booktabs and graphicx if loaded."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence

_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # after \\ they would be read as its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--", "`": r"\`{}"}
    | {"±": r"$\pm$", "−": "$-$", "²": "$^2$", "×": r"$\times$", "Δ": r"$\Delta$"}
)
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_SIGNS |= {
    ord(unicodedata.lookup(f"GREEK {size} LETTER {name.replace('ambda', 'amda')}")): f"$\\{name}$"
    for name in _GREEK.split()
    for size in ["CAPITAL" if name.istitle() else "SMALL"]
}
_RULES = "".join(rf"\providecommand\{rule}rule\hline" for rule in ("top", "mid", "bottom"))
_WRAP = 45  # characters in a line of a column that wraps
_LINES = 32  # of one float


def latex(
    cells: list[list[str]],
    figures: list[bool],
    title: str,
    notes: Sequence[str],
    bold: Collection[tuple[int, int]] = (),
    caption: str = "",
) -> str:
    """`cells` are the header and the rows, and `figures` marks the columns of numbers.

    `bold` holds (row, column) pairs, and `caption` follows the title.
    """
    header, *rows = cells
    wraps = [max(map(len, column)) > _WRAP for column in zip(*cells, strict=True)]

    def line(number: int) -> str:
        texts = map(_cell, rows[number] if number >= 0 else header, figures, wraps)
        marked = (
            rf"\textbf{{\boldmath {text}}}" if (number, column) in bold else text
            for column, text in enumerate(texts)
        )
        return " & ".join(marked) + r" \\"

    def tabular(part: Sequence[int]) -> list[str]:
        columns = "".join("r" if right else "l" for right in figures)
        rules = [r"\toprule", line(-1), r"\midrule", *map(line, part), r"\bottomrule"]
        return [rf"\begin{{tabular}}{{{columns}}}", *rules, r"\end{tabular}"]

    if not title and not notes:
        return "\n".join([_RULES, *tabular(range(len(rows)))])
    lines = ["% Best with booktabs, and with graphicx, which shrinks a wide table to fit."]
    parts, after = list(_pages(rows)), f". {caption}" * bool(caption)
    for number, part in enumerate(parts, start=1):
        counter = f" ({number} of {len(parts)})" if len(parts) > 1 else ""
        label = "-".join(re.findall("[a-z0-9]+", (title + counter).lower()))
        lines += [
            r"\begin{table}",
            rf"\centering{_RULES}",
            rf"\caption{{{_prose(title + counter + after)}}}\label{{tab:{label}}}\smallskip",
            r"\sbox0{%",
            *tabular(part),
            r"\unskip}",
            r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
            r"\usebox0",
        ]
        if notes and number == len(parts):
            lines.append(rf"\par\smallskip\raggedright\footnotesize {_prose(' '.join(notes))}")
        lines.append(r"\end{table}")
    return "\n".join(lines)


def _pages(rows: list[list[str]]) -> Iterator[list[int]]:
    """A float cannot break, so a long table takes several."""
    page: list[int] = []
    used = 0
    for number, row in enumerate(rows):
        height = max(1, math.ceil(max(map(len, row)) / (0.9 * _WRAP)))
        if page and used + height > _LINES:
            yield page
            page, used = [], 0
        page.append(number)
        used += height
    yield page


def _cell(text: str, figure: bool, wraps: bool) -> str:
    text = _escaped(re.sub(r"(?<![\w.])-(?=\d)", "−", text) if figure else text)
    if wraps:  # never at the hyphen of 2e-06
        return rf"\parbox[t]{{{_WRAP // 2}em}}{{\raggedright\exhyphenpenalty=10000 {text}\strut}}"
    return text


def _prose(text: str) -> str:
    text = _escaped(re.sub(r"`([^`]*)`", r"\1", text)).replace("--", "-{}-")
    return re.sub(r'"([^"]*)"', r"``\1''", text)


def _escaped(text: str) -> str:
    """pdfLaTeX stops at a letter that its fonts lack, so there it becomes its code point."""
    return re.sub(
        "[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ°§]",
        lambda sign: rf"\ifdefined\Umathcode {sign[0]}\else U+{ord(sign[0]):04X}\fi{{}}",
        text.translate(_SIGNS),
    )

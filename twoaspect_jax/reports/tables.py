"""Tables as plain text, Markdown and LaTeX."""

import math
import re
from collections.abc import Sequence
from typing import Any

from twoaspect_jax.scoring.metrics import HEADLINE

Table = Sequence[Sequence[str]]  # the first row is the header

TITLES = dict(
    zip(HEADLINE, ("Score", "CCC valence", "CCC arousal", "F1 expression", "F1 AU"), strict=True)
)


def number(value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:.3f}"


def interval(bounds: Sequence[float] | None) -> str:
    return " to ".join(map(number, bounds)) if bounds else "-"


def text_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in table
    )


def markdown_table(table: Table) -> str:
    rule = ["---", *["---:"] * (len(table[0]) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (table[0], rule, *table[1:]))


def latex_table(table: Table) -> str:
    """For the booktabs package."""
    header, *rows = (
        re.sub(r"[_%#]", r"\\\g<0>", " & ".join(row)).replace("±", r"$\pm$") + r" \\"
        for row in table
    )
    opening = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    lines = opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"
    return "\n".join(lines) + "\n"


def score_text(scores: dict[str, Any]) -> str:
    headline = [["", "All rows", "95% interval", "Complete rows only"]]
    for name, title in TITLES.items():
        bounds, complete = scores["interval_95"][name], scores["complete_rows_only"][name]
        headline.append([title, number(scores[name]), interval(bounds), number(complete)])
    others = [
        [f"Per-video CCC {name}", number(ccc)] for name, ccc in scores["per_video_ccc"].items()
    ]
    others.append(["Expression accuracy", number(scores["accuracy_expression"])])
    by_class = [
        [[title, "F1"], *([name, number(f1)] for name, f1 in scores[key].items())]
        for title, key in (("Expression", "f1_by_expression"), ("AU", "f1_by_au"))
        if scores[key]
    ]
    tables = map(text_table, (headline, others, *by_class))
    return "\n\n".join([f"{scores['rows']:,} rows of {scores['videos']:,} videos", *tables])


def survey_text(survey: dict[str, Any]) -> str:
    splits = survey["splits"]
    table = [["", *splits]]
    below_a_task = False
    for name in next(iter(splits.values()), ()):
        is_total = name.startswith(("with ", "unreadable ", "missing "))
        indent = "  " if below_a_task and not is_total else ""
        below_a_task |= is_total
        table.append([indent + name, *(f"{counts[name]:,}" for counts in splits.values())])
    return f"{text_table(table)}\n\n" + "\n".join(survey["problems"] or ["No problems."])

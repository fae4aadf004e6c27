"""Writing a plot, and the data behind it, to files."""

from pathlib import Path

import pandas as pd

from oodbench.report.formats import render
from oodbench.report.plots import IMAGE_FORMATS, Plot
from oodbench.report.view import View
from oodbench.util.errors import UserError


def plot_data(view: View, plot: Plot) -> pd.DataFrame:
    """Return the data behind a plot, each row naming its selection rule."""
    return plot.data.assign(select=plot.rule or view.rule.name).reset_index(drop=True)


def save_plot(view: View, plot: Plot, path: Path) -> list[Path]:
    """Write the image that `path` names and a CSV file beside it, or only the CSV file."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in (*IMAGE_FORMATS, "csv"):
        raise UserError(f"{path}: a plot's file must end in .png, .pdf, .svg or .csv.")
    text = render(plot_data(view, plot), "csv") + "\n"
    image = None if kind == "csv" else plot.image(kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    if image is None:
        path.write_text(text, "utf-8")
        return [path]
    path.write_bytes(image)
    data = path.with_suffix(".csv")
    # Nobody named this file, so it must not replace one of the user's own.
    while data.exists() and not _is_plot_data(data, text):
        data = data.with_suffix(".data.csv")
    data.write_text(text, "utf-8")
    return [path, data]


def _is_plot_data(path: Path, text: str) -> bool:
    """Tell whether a file has the columns of `text`, or begins and ends as most plots' data do."""
    with path.open("rb") as file:
        header = file.readline().strip()
    usual = header.startswith(b"dataset,test_domain,") and header.endswith(b",select")
    return usual or header == text[: text.index("\n")].encode()

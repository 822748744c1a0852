"""One self-contained HTML page of figures and tables."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import jinja2
from matplotlib.figure import Figure

from fcm_jax._io.tables import Table, cell_text

FigureFormat = Literal["png", "pdf", "svg"]
FIGURE_FORMATS = get_args(FigureFormat)


@dataclass(frozen=True)
class Section:
    """`figure` is also saved beside the page as `name`.png. A `folded` table starts closed."""

    name: str
    title: str
    text: str
    figure: Figure | None = None
    table: Table | None = None
    folded: bool = True


def write_page(
    path: Path,
    title: str,
    introduction: str,
    sections: Iterable[Section],
    format: FigureFormat = "png",
) -> None:
    """Each figure is saved as PNG, and also in any other `format`."""
    pictures, drawn = {}, []
    for section in sections:
        drawn.append(replace(section, figure=None))  # A figure holds megabytes.
        if section.figure is not None:
            file = path.with_name(f"{section.name}.png")
            for kind in {"png", format}:
                section.figure.savefig(file.with_suffix(f".{kind}"))
            pictures[section.name] = base64.b64encode(file.read_bytes()).decode()
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = environment.get_template("page.html").render(
        title=title,
        introduction=introduction,
        sections=drawn,
        pictures=pictures,
        cell_text=cell_text,
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")

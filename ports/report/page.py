"""One self-contained HTML file from a template. Users' names show as text."""

import base64
import io
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from ports import __version__
from ports.files import write_text
from ports.framework import Framework
from ports.report.terminal import printable

TEMPLATES = Path(__file__).parent / "templates"
FRAMEWORK_COLOURS = {Framework.KERAS: "#c2255c", Framework.TORCH: "#1971c2"}
INK, RULE = "#57606a", "#e4e7eb"  # as --muted and --rule in base.html


def write_page(path: Path, template: Path, **context: object) -> None:
    """Render a template that extends `base.html`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.filters["picture"] = inline_picture
    page = environment.get_template(template.name).render(version=__version__, **context)
    write_text(path, page)


def new_plot(width: float = 5.4, height: float = 3.4) -> tuple[Figure, Axes]:
    """A figure with one set of axes, in the pages' style. Sizes are in inches."""
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(RULE)
    axes.tick_params(color=RULE, labelcolor=INK, labelsize=9)
    axes.grid(color=RULE, linewidth=0.6)
    axes.set_axisbelow(True)
    return figure, axes


def inline_figure(figure: Figure, description: str) -> Markup:
    """An `<img>` of the figure. No text is read as maths, so give a log axis a plain formatter."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    drawing = io.BytesIO()
    # Text stays text, for the browser: matplotlib's own font lacks most scripts.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ports"}):
        figure.savefig(drawing, format="svg", metadata={"Date": None})
    return _image("plot", "svg+xml", drawing.getvalue(), description)


def inline_picture(pixels: np.ndarray, description: str) -> Markup:
    """An `<img>` of uint8 pixels of (height, width, channels). In templates, `| picture(...)`."""
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
    return _image("picture", "png", file.getvalue(), description)


def _image(css_class: str, kind: str, content: bytes, description: str) -> Markup:
    tag = Markup('<img class="{}" alt="{}" src="data:image/{};base64,{}">')
    return tag.format(css_class, printable(description), kind, base64.b64encode(content).decode())

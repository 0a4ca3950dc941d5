"""A matplotlib figure on which names stay text, written whole or not at all."""

import contextlib
import warnings
from typing import Any, Dict, Iterator, List, Tuple

from ..storage import PathLike
from ..storage.pictures import format_of, save_figure
from .text import printable

_FONT = "DejaVu Sans"
_STYLE = {
    "font.family": _FONT,
    "font.size": 9,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "text.usetex": False,
}


class Canvas:
    def __init__(self, size: Tuple[float, float], format: str) -> None:
        from matplotlib.figure import Figure

        self.figure: Any = Figure(figsize=size, layout="constrained")
        self.axes: Any = self.figure.add_subplot()
        self._format = format
        self._families: List[str] = [_FONT]
        self._drawable: Dict[str, bool] = {}

    def write(self, x: float, y: float, text: str, **style: Any) -> Any:
        """A `$` is no formula here."""
        return self.axes.text(x, y, text, parse_math=False, family=list(self._families), **style)

    def legible(self, name: str) -> str:
        """An escape stands for a character that no installed font has, except in an SVG file,
        whose viewer brings its own fonts."""
        return printable(
            name, lambda c: c.isprintable() and (self._format == "svg" or self._has(c))
        )

    def _has(self, character: str) -> bool:
        from matplotlib import font_manager

        if character not in self._drawable:
            self._drawable[character] = False
            fonts = font_manager.fontManager.ttflist
            for entry in sorted(fonts, key=lambda font: (font.name != _FONT, font.fname)):
                is_plain = entry.style == "normal" and entry.weight in (400, "normal")
                if not is_plain or entry.name.startswith(("Last Resort", "cm", "STIX")):
                    continue
                with contextlib.suppress(OSError, RuntimeError):
                    if font_manager.get_font(entry.fname).get_char_index(ord(character)):
                        self._drawable[character] = True
                        self._families += [] if entry.name in self._families else [entry.name]
                        break
        return self._drawable[character]


@contextlib.contextmanager
def drawing(path: PathLike, size: Tuple[float, float]) -> Iterator[Canvas]:
    format = format_of(path)
    import matplotlib

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        canvas = Canvas(size, format)
        yield canvas
        save_figure(canvas.figure, path)

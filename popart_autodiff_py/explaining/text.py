"""Names and numbers for people to read."""

from typing import Callable


def printable(name: str, can_show: Callable[[str], bool] = str.isprintable) -> str:
    """With an escape for each character that cannot be shown."""
    return "".join(c if can_show(c) else c.encode("unicode_escape").decode() for c in name)


def shortened(name: str, most: int) -> str:
    """The end of a name tells the most."""
    return name if len(name) <= most else "…" + name[1 - most :]


def format_count(count: float) -> str:
    count = float(f"{count:.3g}")
    power = min((len(str(int(count))) - 1) // 3, 5)
    return f"{count / 1000**power:g} {' kMGTP'[power]}".strip()

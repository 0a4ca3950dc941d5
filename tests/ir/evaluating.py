"""The integer that a symbolic size stands for."""

import math

_FUNCTIONS = {
    "div": lambda a, b: a // b,
    "min": min,
    "unless_zero": lambda size, otherwise: size or otherwise,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


def value_of(dim, sizes):
    """`sizes` is by the text of each named or fresh dimension."""

    def of_atom(atom):
        if not atom.arguments:
            return sizes[atom]
        return _FUNCTIONS[atom.function](*(value_of(each, sizes) for each in atom.arguments))

    if not hasattr(dim, "terms"):
        return dim
    return sum(factor * math.prod(map(of_atom, atoms)) for atoms, factor in dim.terms.items())

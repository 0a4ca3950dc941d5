"""Slopes by central differences, and the evidence on whether a case is smooth at its inputs."""

import functools
import warnings
from typing import Any, Callable, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tests.conformance.cases import agree, flat, float_names, leaves, mapped, on_runtime
from tests.support import differences

_NARROW = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
#: ONNX's evaluator loops over elements in Python.
_MOST_EVALUATED_ELEMENTS = 1000


class Reference(NamedTuple):
    name: str
    function: Callable[..., Any]
    dtype: type
    step: float
    #: What its slopes are good to, relative to their size.
    accuracy: float


def references(case, outputs, tolerance):
    """The ways to compute the case that give `outputs`, best first, each made when first needed."""
    wide, narrow = (
        functools.partial(_retyped, case.model, dtype)
        for dtype in (TensorProto.DOUBLE, TensorProto.FLOAT)
    )
    makers = [("float64", lambda: on_runtime(wide()), np.float64, 1e-6, 1e-4)]
    if sum(leaf.size for leaf in leaves(list(case.feeds.values()))) <= _MOST_EVALUATED_ELEMENTS:
        makers += [("float64", lambda: differences.evaluator(wide()), np.float64, 1e-6, 1e-4)]
    makers += [
        ("float32", lambda: on_runtime(narrow()), np.float32, step, 3e-3)
        for step in (2**-7, 2**-10, 2**-3)
    ]

    @functools.lru_cache(maxsize=None)
    def made(index):
        name, make, *rest = makers[index]
        try:
            reference = Reference(name, make(), *rest)
            found = _call(reference, case.feeds)
            # Some outputs are float32 whatever the inputs are, too coarse for a short step.
            dtypes = {
                leaf.dtype.type for name in float_names(found) for leaf in leaves(found[name])
            }
            is_coarse = reference.dtype == np.float64 and np.float32 in dtypes
            return reference if agree(found, outputs, tolerance) and not is_coarse else None
        except Exception:  # It lacks the op or the type. Neither runtime's errors share a base.
            return None

    return lambda: filter(None, map(made, range(len(makers))))


def _call(reference, feeds):
    floats = float_names(feeds)
    cast = {name: mapped(lambda a: a.astype(reference.dtype), feeds[name]) for name in floats}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return reference.function({**feeds, **cast})


def slope(reference, feeds, name, direction, outputs):
    """Of the elements of `outputs` along a direction, or None where they have none.

    At a kink the slopes on the two sides differ, and at a jump they grow as the step shrinks.
    An infinity or a NaN that stays what it is, as in a mask, has a slope of zero.
    """

    def at(step):
        moved = mapped(lambda x, v: x.astype(np.float64) + step * v, feeds[name], direction)
        found = _call(reference, {**feeds, name: moved})
        return flat(found[each] for each in outputs)

    step = reference.step
    try:
        points = np.stack([at(k * step) for k in range(-2, 3)])
    except Exception:  # The input decides a shape, or has left the op's domain.
        return None
    is_fixed = (points == points[0]).all(0) | np.isnan(points).all(0)
    far_behind, behind, here, ahead, far_ahead = np.where(is_fixed, 0, points)
    with np.errstate(all="ignore"):
        forwards = (4 * ahead - 3 * here - far_ahead) / (2 * step)
        backwards = (3 * here - 4 * behind + far_behind) / (2 * step)
        central = (8 * (ahead - behind) - (far_ahead - far_behind)) / (12 * step)
        doubt = max(np.linalg.norm(each - central) for each in (forwards, backwards))
    is_smooth = doubt <= reference.accuracy * size_of(central)
    return central if is_smooth and np.isfinite(central).all() else None


def size_of(slopes):
    """A small slope may be a difference of terms near 1, and is no more exact than they are."""
    return max(np.linalg.norm(slopes), 0.1)


def _retyped(model, dtype):
    """The model with every narrower float as `dtype`."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    _retype(model, dtype)
    return model


def _retype(message, dtype):
    if isinstance(message, onnx.TypeProto.Tensor):
        if message.elem_type in _NARROW:
            message.elem_type = dtype
    elif isinstance(message, TensorProto):
        if message.data_type in _NARROW:
            array = numpy_helper.to_array(message)
            array = array.astype(onnx.helper.tensor_dtype_to_np_dtype(dtype))
            message.CopyFrom(numpy_helper.from_array(array, message.name))
    elif isinstance(message, onnx.AttributeProto) and message.name in ("to", "dtype"):
        if message.i in _NARROW:
            message.i = dtype
    elif isinstance(message, onnx.AttributeProto) and message.name.startswith("value_float"):
        value = np.array(onnx.helper.get_attribute_value(message), np.float32)
        message.CopyFrom(onnx.helper.make_attribute("value", numpy_helper.from_array(value)))
        _retype(message.t, dtype)
    else:
        for field, value in message.ListFields():
            if field.message_type is not None:
                for each in [value] if hasattr(value, "ListFields") else value:
                    _retype(each, dtype)

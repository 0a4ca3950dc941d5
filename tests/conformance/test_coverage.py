"""A newer onnx may bring an op that nothing here can differentiate."""

import onnx

from popart_autodiff_py.passes.support import UNSUPPORTED, support_of


def _has_float(parameters):
    return any("(float)" in type for each in parameters for type in each.types)


def test_every_standard_op_from_floats_to_floats_is_supported():
    opset = onnx.defs.onnx_opset_version()
    names = [
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if not schema.domain and _has_float(schema.inputs) and _has_float(schema.outputs)
    ]
    assert len(names) > 100
    assert [name for name in names if support_of(("", name), opset) == UNSUPPORTED] == []

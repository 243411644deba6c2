"""The values that pass from one part of an ONNX graph to the next.

ONNX Runtime's own NumPy arrays will not do: they show a float8 as its bits, and lack bfloat16.
"""

import ctypes
import re
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper, parser
from onnxruntime import OrtValue

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.core.dtypes import DTYPES
from tensorop_cli.tensors.tensor import Tensor


class Value(NamedTuple):
    type: Any
    """Its TypeProto."""
    for_runtime: Any
    array: Any = None
    """None unless it is a tensor of numbers."""
    borrows_from: Any = None
    """What must outlive it."""


def value_of(array: Any) -> Value:
    array = np.asarray(array, order="C")
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    bits = array.view(DTYPES[array.dtype.name].carrier)
    shared = OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element)
    return Value(helper.make_tensor_type_proto(element, array.shape), shared, array)


def result_of(made: Any, type_name: str, feeds: Any) -> Value:
    """`type_name` is the runtime's, such as `seq(tensor(float))`."""
    array = None
    if made.has_value() and made.is_tensor() and made.element_type() != TensorProto.STRING:
        raw = ctypes.string_at(made.data_ptr(), made.tensor_size_in_bytes())
        proto = TensorProto(dims=made.shape(), data_type=made.element_type(), raw_data=raw)
        array = numpy_helper.to_array(proto)
        if type_name.startswith("tensor") and array.dtype.name in DTYPES:
            # A copy, so that the runtime can free the memory of the whole part.
            return value_of(array.copy())
    text = re.sub(r"tensor\((\w+)\)", r"\1[]", type_name)
    return Value(parser.parse_graph(f"g ({text} x) => () {{}}").input[0].type, made, array, feeds)


def recordable(name: str, array: Any) -> Tensor:
    """A dtype that tensorop lacks, such as int4, is widened exactly."""
    if array.dtype.name not in DTYPES:
        array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return as_tensor(name, array)

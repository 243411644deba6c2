"""The positions of a batch that are padding, where sound kernels give whatever suits them."""

import numpy as np

from tensorop_cli.check.rows import numbers
from tensorop_cli.core.layout import Shape
from tensorop_cli.tensors.tensor import HostArray
from tensorop_cli.tracing.trace import Recordings

Padding = dict[Shape, HostArray]
"""For a batch size and a length, True at the positions that are padding."""


def padding_in(inputs: Recordings) -> Padding:
    """From the masks that transformers and torch.nn take, which mean opposite things."""
    found = Padding()
    for name in (each for each in inputs if each.endswith(("attention_mask", "key_padding_mask"))):
        mask = inputs[name].open()
        if len(mask.layout.shape) != 2 or not mask.layout.size:
            continue
        values = numbers(mask)
        is_additive = values.min() < 0
        is_padding = values != 0 if is_additive or "key_padding" in name else values == 0
        shapes = [each.open().layout.shape for key, each in inputs.items() if key != name]
        # With a key-value cache, the mask begins with positions that are not in the input.
        if shapes and len(shapes[0]) > 1 and not any(values.shape[1] in s[1:] for s in shapes):
            is_padding = is_padding[:, -shapes[0][1] :]
        found[is_padding.shape] = is_padding | found.get(is_padding.shape, False)
    return found


def padded_rows(padding: Padding, shape: Shape) -> HostArray | None:
    """True in the rows that are padding, in that shape, unless none or all are."""
    rows, found = shape[:-1], np.zeros((), bool)
    for (batch, length), is_padding in padding.items():
        if rows == (batch * length,):
            found = found | is_padding.reshape(-1, 1)
        elif rows[:1] == (batch,):
            for axis in (axis for axis in range(1, len(rows)) if rows[axis] == length):
                others = [each for each in range(1, len(shape)) if each != axis]
                found = found | np.expand_dims(is_padding, others)
        elif rows == (length, batch):
            found = found | is_padding.T[..., None]
    return np.broadcast_to(found, shape) if found.any() and not found.all() else None

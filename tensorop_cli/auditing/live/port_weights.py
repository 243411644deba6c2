"""The port's own weights in place of the reference's, and whether their format explains them."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.auditing.drift import LEAST_ROUNDING
from tensorop_cli.auditing.job import some_layers
from tensorop_cli.auditing.live.partners import Partners
from tensorop_cli.auditing.live.segments import WeightOf
from tensorop_cli.auditing.live.sources import ALIKE
from tensorop_cli.auditing.live.tape import Recording, Site
from tensorop_cli.auditing.weights import WEIGHTS_FIX
from tensorop_cli.check.results import Cause
from tensorop_cli.check.rows import numbers
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import whole_box
from tensorop_cli.core.text import format_shape, format_share
from tensorop_cli.engine.plan import boxes, leading_tile
from tensorop_cli.jobs.job import with_values
from tensorop_cli.store.reader import Reader
from tensorop_cli.tensors.tensor import HostArray, Tensor
from tensorop_cli.tracing.pytorch import plain_name

_RUN = 16
"""So many neighbours share a scale in every usual format."""
_CORNER = 64
_AT_ONCE = 1 << 20


class StoredWeights(NamedTuple):
    tensors: Mapping[str, Callable[[], Tensor]]
    is_gguf: bool = False
    has_blocks: bool = False
    """Whether some are quantised in a format of ggml's."""


def stored_weights(given: Any, reader: Reader) -> StoredWeights:
    """From a state dict, or a file or folder of any format."""
    if not isinstance(given, str):
        if not isinstance(given, Mapping):
            raise InputError(f"weights is a {type(given).__name__}", "Give a state dict or a path.")
        return StoredWeights(
            {
                plain_name(key): partial(_of_array, key, each)
                for key, each in given.items()
                if hasattr(each, "shape")
            }
        )
    if (listing := reader.listing(given)) is None:
        reader.open(given)
        raise InputError(f"{given} is one tensor", "Name the port's whole file of weights.")
    tensors = {
        plain_name(entry.key.removeprefix(listing.group).replace("/", ".")): partial(
            lambda entry: with_values(listing.open(entry)), entry
        )
        for entry in listing.entries
        if entry.layout
    }
    is_gguf = listing.container.format == "GGUF"
    return StoredWeights(tensors, is_gguf, any(e.storage == "quantised" for e in listing.entries))


class PortWeights:
    """A weight that the port lacks is the reference's."""

    def __init__(
        self, stored: StoredWeights, model: Any, recording: Recording, partners: Partners
    ) -> None:
        self._stored, self._partners = stored.tensors, partners
        self.reference = dict(chain(model.named_parameters(), model.named_buffers()))
        self._orders = recording.orders
        self._weight = lru_cache(maxsize=2)(self._found)
        self._lacking: dict[str, None] = {}
        self.are_given, self.used = bool(stored.tensors), 0

    def at(self, site: Site) -> WeightOf:
        return lambda name: self._weight(name, self._name_at(site, name))[1]

    def faults(self, site: Site, name: str) -> list[Cause]:
        key, own = self._weight(name, self._name_at(site, name))
        right = self.reference[name].detach().cpu()
        if key is None or (error := unexplained(own, right)) is None:
            return []
        evidence = f"{key} is {format_share(error.distance)} from the reference's"
        if other := equal_weight(own, self.reference, name):
            return [Cause("weights-differ", f"{evidence}, and equals its {other}", WEIGHTS_FIX)]
        if error.factor is not None:
            evidence += f", and about {error.factor:.3g} times as large"
        else:
            evidence += f", and its format explains up to {format_share(error.allowed)}"
            evidence += ", though not in every row" * (error.distance <= error.allowed)
        return [Cause("weights-differ", evidence, WEIGHTS_FIX)]

    def warnings(self) -> list[str]:
        """Once the run is judged."""
        if not self.used:
            hint = "Give the weights of the port that was captured."
            raise InputError("none of the port's weights is one of the model's", hint)
        if not self._lacking:
            return []
        return [f"{some_layers(list(self._lacking))} not in the port's weights, so not compared"]

    def _name_at(self, site: Site, name: str) -> str:
        """A tied weight has a name in each of its layers, and the port may have a copy for each."""
        own = site.call.module.named_parameters(site.call.layer, recurse=False)
        return next((key for key, each in own if each is self.reference[name]), name)

    def _found(self, name: str, here: str) -> tuple[str | None, Any]:
        right = self.reference[name].detach().cpu()
        if not self._stored:
            return None, right
        for keys in self._keys(name, here, right):
            parts = [self._stored[key]() for key in keys]
            if not all(each.layout.dtype.is_float for each in parts):
                hint = "Give the dequantised values, or a GGUF file."
                raise InputError(f"the port's {keys[0]} holds codes, with no scales", hint)
            forms = self._forms([_loaded(each) for each in parts], here, right)
            if (best := min(forms, key=partial(_distance, right), default=None)) is None:
                shapes = format_shape(parts[0].layout.shape), format_shape(tuple(right.shape))
                raise InputError(
                    f"the port's {keys[0]} is {shapes[0]}, and the reference's {name} {shapes[1]}",
                    "Give the weights of the port that was captured.",
                )
            self.used += 1
            return keys[0], best
        if isinstance(self.reference[name], torch.nn.Parameter):
            self._lacking[here] = None
        return None, right

    def _keys(self, name: str, here: str, right: Any) -> Iterator[list[str]]:
        """By the name of the port's layer, by the reference's, and else by values."""
        for each in dict.fromkeys((here, name)):
            layer, _, last = each.rpartition(".")
            partner = self._partners.get((layer, 0))
            keys = [f"{call.layer}.{last}".lstrip(".") for call in partner.calls] if partner else []
            yield from (found for found in (keys, [each]) if found and {*found} <= {*self._stored})
        opened = {key: each() for key, each in self._stored.items()}
        distances = {
            key: _distance(
                right, _loaded(each.tile(tuple((0, min(n, _CORNER)) for n in right.shape)))
            )
            for key, each in opened.items()
            if each.layout.shape == tuple(right.shape) and each.layout.dtype.is_float
        }
        best = min(distances, key=distances.__getitem__, default=None)
        # Vectors of many layers are all near to ones.
        if best and distances[best] < (ALIKE if right.ndim > 1 else 2.0**-8):
            yield [best]

    def _forms(self, parts: list[Any], name: str, right: Any) -> Iterator[Any]:
        """Those of the reference's shape, once the orders that activations show are undone."""
        layer = name.rpartition(".")[0]
        outputs, inputs = (self._orders.get((layer, role)) for role in ("outputs", "inputs"))
        for axis in (0, 1)[: 1 + (right.ndim == 2)]:
            if any(each.ndim != right.ndim for each in parts):
                parts = [
                    each.reshape(right.shape) for each in parts if each.numel() == right.numel()
                ]
            if len({(*each.shape[:axis], *each.shape[axis + 1 :]) for each in parts}) != 1:
                continue
            own = torch.cat(parts, axis) if parts[1:] else parts[0]
            own = _taken(_taken(own, axis, outputs), 1 - axis, inputs if own.ndim == 2 else None)
            # Some store the factor of a norm that adds 1 to its weight.
            others = [own.T] if own.ndim == 2 else [own - 1] * (own.ndim == 1)
            yield from (each for each in (own, *others) if each.shape == right.shape)


class WeightError(NamedTuple):
    distance: float
    allowed: float
    factor: float | None
    """How many times the reference's it is, if rounding cannot have made it so."""


def unexplained(own: Any, right: Any) -> WeightError | None:
    """None if rounding or quantising may have left it."""
    rows = [each.reshape(len(each) if each.ndim > 1 else 1, -1) for each in (own, right)]
    step = max(_AT_ONCE // rows[0].shape[1], 1)
    sums = []
    for a, b in zip(*(each.split(step) for each in rows), strict=True):
        error, b = (a - b.to(a.dtype)).nan_to_num(1e9), b.to(a.dtype)
        sums.append(torch.stack([(error * error).sum(1), (b * b).sum(1), (error * b).sum(1)]))
    errors, sizes, products = torch.cat(sums, 1).double()
    if not errors.any():
        return None
    distance = float((errors.sum() / sizes.sum()).sqrt())
    sample = rows[0][:: max(rows[0].numel() // (1 << 16), 1)]
    halves = (
        each for each in (torch.bfloat16, torch.float16) if sample.to(each).to(sample).equal(sample)
    )
    rounding = max([LEAST_ROUNDING, *(torch.finfo(each).eps / 2 for each in halves)])
    ties = max(_ties(sample), _ties(rows[0][:256].T)) if own.ndim > 1 else 0.0
    # The levels of a float's grid lie further apart where most of the norm is.
    allowed = rounding + min(4 * ties, 0.04 + 1.5 * ties)
    gain = float(products.sum() / sizes.sum())
    is_scaled = abs(gain) > rounding + 3 * distance**2 + 5 * distance / own.numel() ** 0.5
    worst = float((errors / sizes.clamp(min=float(sizes.mean()))).max().sqrt())
    is_explained = distance <= allowed and not is_scaled and worst <= min(6 * allowed, 0.9)
    if is_explained and distance < 0.6:
        return None
    return WeightError(distance, allowed, 1 + gain if is_scaled else None)


def equal_weight(own: Any, weights: Mapping[str, Any], name: str) -> str | None:
    """The name of another weight whose first values are these. `own` may be only a corner."""
    right = weights[name]
    others = {key: each for key, each in weights.items() if each.shape == right.shape}
    distances = {key: _distance(each.detach().cpu(), own) for key, each in others.items()}
    best = min(distances, key=distances.__getitem__)
    is_equal = distances[best] < min(distances[name] / 3, ALIKE if right.ndim > 1 else 2.0**-8)
    return best if is_equal else None


def _ties(rows: Any) -> float:
    """How often two neighbours are equal. On an even grid that is about the relative error."""
    length = min(_RUN, rows.shape[1])
    runs = rows[:, : rows.shape[1] // length * length].reshape(-1, length)[: 1 << 12]
    # A block that was lost holds one value, which says nothing of the grid.
    runs = runs[(runs != runs[:, :1]).any(1)]
    equal = (runs[:, None] == runs[:, :, None]).sum() - runs.numel()
    return float(equal) / max(runs.numel() * (length - 1), 1)


def _distance(right: Any, own: Any) -> float:
    corner = tuple(slice(min(size, _CORNER)) for size in own.shape)
    a, b = own[corner].double(), right[corner].double()
    return float(((a - b).norm() / b.norm().clamp(min=1e-300)).nan_to_num(np.inf))


def _taken(weight: Any, axis: int, order: HostArray | None) -> Any:
    if order is None or not weight.ndim or order.max() >= weight.shape[axis]:
        return weight
    return weight.index_select(axis, torch.tensor(order))


def _loaded(tensor: Tensor) -> Any:
    shape = tensor.layout.shape
    values = np.empty(shape, np.float64 if tensor.layout.dtype.itemsize == 8 else np.float32)
    for box in boxes(whole_box(shape), leading_tile(shape, _AT_ONCE)):
        values[tuple(slice(start, start + size) for start, size in box)] = numbers(tensor.tile(box))
    return torch.from_numpy(values)


def _of_array(key: str, array: Any) -> Tensor:
    return as_tensor(key, array.dequantize() if getattr(array, "is_quantized", False) else array)

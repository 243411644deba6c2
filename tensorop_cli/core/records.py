"""Results as strict JSON."""

import math
from typing import Any

from tensorop_cli.core.dtypes import DType

Record = dict[str, Any]


def as_record(value: Any) -> Any:
    """NaN and the infinities become strings, a dtype its name, and a named tuple its fields."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if isinstance(value, DType):
        return value.name
    if hasattr(value, "_asdict"):
        value = fields_of(value)
    if isinstance(value, dict):
        return {key: as_record(item) for key, item in value.items()}
    return [as_record(item) for item in value]


def fields_of(found: Any) -> Record:
    """A named tuple's own, unless its method `fields` gives others."""
    fields: Record = found.fields() if hasattr(found, "fields") else found._asdict()
    return fields

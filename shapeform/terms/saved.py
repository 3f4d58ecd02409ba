"""Field types and base classes for the schema of a saved model.

A saved form's fields are the file's keys. Each stores the runtime attribute of the same name, or the
one that its `Attribute` names, so a runtime class can change without changing the file format.
"""

import math
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    SerializeAsAny,
    ValidationInfo,
    model_validator,
)

from shapeform.arrays import Array
from shapeform.terms.axes import Box


@dataclass(frozen=True)
class Attribute:
    """Annotates a field whose runtime attribute has another ``name``."""

    name: str


class Saved(BaseModel):
    """A saved form. A subclass passes ``runtime_type`` as a class keyword, or overrides `restore`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    runtime_type: ClassVar[type]

    def __init_subclass__(cls, runtime_type: type | None = None) -> None:
        super().__init_subclass__()
        if runtime_type:
            cls.runtime_type = runtime_type

    @classmethod
    def derive_fields(cls, value: Any) -> dict[str, Any]:
        """Return the fields, by key, that are not attributes of the runtime ``value``."""
        return {}

    @classmethod
    def from_attributes(cls, value: Any, **fields: Any) -> Self:
        """Save the attributes of ``value``, recursively, except for the given ``fields``."""
        return cls.model_validate(cls._read_attributes(value, fields))

    def restore(self) -> Any:
        """Return the runtime value, by default ``runtime_type`` of the restored attributes."""
        return self.runtime_type(**self.restore_attributes())

    def restore_attributes(self, *excluded: str) -> dict[str, Any]:
        """Return the runtime attributes by name, except those of the ``excluded`` keys."""
        names = self._get_attribute_names(*excluded)
        return {name: restore_value(getattr(self, key)) for key, name in names.items()}

    @model_validator(mode="before")
    @classmethod
    def _convert_runtime_value(cls, value: Any) -> Any:
        """Accept a dataclass by its attributes, and a tuple in the order of the fields."""
        if isinstance(value, tuple):
            return dict(zip(cls.model_fields, value, strict=True))
        return cls._read_attributes(value, {}) if is_dataclass(value) else value

    @classmethod
    def _read_attributes(cls, value: Any, fields: dict[str, Any]) -> dict[str, Any]:
        fields = cls.derive_fields(value) | fields
        names = cls._get_attribute_names(*fields)
        return {key: getattr(value, name) for key, name in names.items()} | fields

    @classmethod
    def _get_attribute_names(cls, *excluded: str) -> dict[str, str]:
        """Return the attribute of each key. ``kind`` has none: it identifies the form."""
        return {
            key: next((item.name for item in field.metadata if isinstance(item, Attribute)), key)
            for key, field in cls.model_fields.items()
            if key not in ("kind", *excluded)
        }


def restore_value(value: Any) -> Any:
    """Return the runtime value of a field's ``value``, in which each list becomes a tuple."""
    if isinstance(value, list):
        return tuple(map(restore_value, value))
    if isinstance(value, dict):
        return {key: restore_value(entry) for key, entry in value.items()}
    return value.restore() if hasattr(value, "restore") else value


class _FloatArray(Saved):
    shape: list[int]
    values: list[float | Literal["nan", "inf", "-inf"]]


class _IntArray(Saved):
    shape: list[int]
    values: list[int]


class _BoolArray(Saved):
    shape: list[int]
    values: list[bool]


def _read_real(value: Any) -> Any:
    return float(value) if isinstance(value, str) and value in ("nan", "inf", "-inf") else value


def _write_real(value: float) -> float | str:
    """Write a non-finite ``value`` as a string, because JSON cannot represent it."""
    return value if math.isfinite(value) else str(value)


def _read_array(form: type[_FloatArray | _IntArray | _BoolArray], dtype: type, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    flat = form.model_validate(value, strict=True)
    return np.array(flat.values, dtype=dtype).reshape(flat.shape)


def _write_array(array: Array) -> dict[str, Any]:
    return {"shape": list(array.shape), "values": list(map(_write_real, array.ravel().tolist()))}


_ARRAY_SERIALIZER = PlainSerializer(_write_array, Any)
Real = Annotated[float, BeforeValidator(_read_real), PlainSerializer(_write_real, Any)]
Floats = Annotated[Any, PlainValidator(partial(_read_array, _FloatArray, float)), _ARRAY_SERIALIZER]
Ints = Annotated[Any, PlainValidator(partial(_read_array, _IntArray, int)), _ARRAY_SERIALIZER]
Bools = Annotated[Any, PlainValidator(partial(_read_array, _BoolArray, bool)), _ARRAY_SERIALIZER]


def read_form(base_class: type[Saved], noun: str, value: Any, info: ValidationInfo) -> Saved:
    """Validate ``value`` as the subclass of ``base_class`` that its ``kind`` selects.

    A runtime ``value`` is saved in its ``form``. Only forms in ``info.context`` are read
    from a file, so that it cannot name an arbitrary class.
    """
    if hasattr(value, "form"):
        value = value.form.from_attributes(value)
    if isinstance(value, base_class):
        return value
    kind = value.get("kind") if isinstance(value, dict) else None
    for form in info.context or ():
        if issubclass(form, base_class) and form.model_fields["kind"].default == kind:
            return form.model_validate(value, strict=True, context=info.context)
    raise ValueError(f"no term has a {noun} of the kind {kind!r}")


class SavedBasis(Saved):
    """A serialized basis of a smooth term. Each subclass gives ``kind`` a unique default."""

    kind: str


AnyBasis = Annotated[
    SerializeAsAny[SavedBasis], BeforeValidator(partial(read_form, SavedBasis, "basis"))
]


class SavedBox(Saved, runtime_type=Box):
    start: Floats
    width: Floats
    flat: Annotated[Ints | None, Attribute("clamped")] = None

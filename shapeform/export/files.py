"""Saved models: versioned JSON with a checksum. The format is in docs/saved-models.md."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shapeform import __version__
from shapeform.data import output
from shapeform.errors import DataError
from shapeform.export import format1
from shapeform.export.schema import SavedModel
from shapeform.export.snapshot import Snapshot

FORMAT = 3


def write_model(snapshot: Snapshot, path: str | os.PathLike[str]) -> None:
    """Save ``snapshot`` to ``path``."""
    _write_document(_dump_snapshot(snapshot), path)


def write_quantile_models(snapshots: Sequence[Snapshot], path: str | os.PathLike[str]) -> None:
    """Save ``snapshots``, one for each quantile, to ``path``."""
    _write_document({"quantiles": list(map(_dump_snapshot, snapshots))}, path)


def _dump_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    """Return the JSON data of ``snapshot``. A repeated basis is its index among the distinct ones."""
    model = SavedModel.from_snapshot(snapshot).model_dump()
    bases: list[Any] = []
    for owner in _list_basis_owners(model):
        if owner["basis"] in bases:
            owner["basis"] = bases.index(owner["basis"])
        else:
            bases.append(owner["basis"])
    return model


def _restore_snapshot(model: dict[str, Any]) -> Snapshot:
    """Invert `_dump_snapshot`."""
    bases = []
    for owner in _list_basis_owners(model):
        if not isinstance(basis := owner["basis"], int):
            bases.append(basis)
        elif basis in range(len(bases)):
            owner["basis"] = bases[basis]
        else:
            raise ValueError(f"no earlier basis has the index {basis}")
    return SavedModel.from_json(model).restore()


def _list_basis_owners(model: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the entries of ``model`` that have a basis: the functions, then the covariance's."""
    try:
        functions = [function for term in model["terms"] for function in term["functions"]]
        entries = [*functions, *model["companion"]["features"]["nodes"]]
    except (KeyError, TypeError):  # the schema names the invalid field
        return []
    return [entry for entry in entries if isinstance(entry, dict) and "basis" in entry]


def _write_document(model: Any, path: str | os.PathLike[str]) -> None:
    header = {"shapeform": __version__, "format": FORMAT, "sha256": compute_checksum(model)}
    text = json.dumps(header | {"model": model}, allow_nan=False, separators=(",", ":"))
    output.write_atomically(path, text.encode() + b"\n")


def read_model(path: str | os.PathLike[str]) -> Snapshot | list[Snapshot]:
    """Load the model at ``path``, or its list of models if it has several quantiles."""
    document = _read_document(path)
    with report_inconsistency(path):
        model = (
            format1.migrate_model(document["model"])
            if document["format"] == 1
            else document["model"]
        )
        if list(model) == ["quantiles"]:
            return list(map(_restore_snapshot, model["quantiles"]))
        return _restore_snapshot(model)


@contextmanager
def report_inconsistency(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report any exception as an invalid file at ``path``: a checksum does not prove validity."""
    try:
        yield
    except Exception as error:
        raise DataError(f"{path} is not a consistent model: {_describe_error(error)}") from None


def _describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, ['model', *first['loc']]))}: {first['msg']}"
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise DataError(
            f"{path} is not a saved model, or is cut short: it is not valid JSON"
        ) from None
    keys = {"shapeform", "format", "sha256", "model"}
    if not isinstance(document, dict) or not keys <= document.keys():
        raise DataError(f"{path} is not a model that shapeform saved")
    if document["format"] not in range(1, FORMAT + 1):
        raise DataError(
            f"{path} has format {document['format']!r}, from shapeform {document['shapeform']!r}; "
            f"this release reads formats up to {FORMAT}, so upgrade shapeform"
        )
    if document["sha256"] != compute_checksum(document["model"]):
        raise DataError(
            f"{path} was edited or damaged after it was saved: its checksum does not match"
        )
    return document


def compute_checksum(model: Any) -> str:
    """Return the SHA-256 digest of the canonical JSON of ``model``."""
    return hashlib.sha256(
        json.dumps(model, sort_keys=True, separators=(",", ":")).encode()
    ).hexdigest()

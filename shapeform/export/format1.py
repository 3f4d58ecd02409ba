"""Migrate the JSON of format 1 to format 2, independently of the library's classes."""

from typing import Any

from shapeform.export.format1_errors import migrate_covariance

Json = dict[str, Any]

_DTYPES = ("float", "int", "bool")


def migrate_model(model: Json) -> Json:
    """Return the JSON ``model`` of format 1 in format 2."""
    # These two have keys that users chose, which could look like those of an array.
    design, record = model["design"], model["record"]
    parts = {
        name: _migrate_arrays(part)
        for name, part in model.items()
        if name not in ("design", "record")
    }
    predictor, support, certificate = parts["predictor"], parts["support"], parts["certificate"]
    terms = [
        {
            "position": int(index),
            "functions": [_migrate_function(function) for function in shape["functions"]],
            "constants": shape["constants"],
            "ranges": shape["ranges"],
            "regions": support["regions"][index],
            "span": None,
            "path": _migrate_arrays(record["paths"].get(index)),
            "curvature": parts["curvature"][index],
            "shape_test": "not available: the model was saved without it",
        }
        for index, shape in predictor["shapes"].items()
    ]
    return {
        "design": _migrate_design(design),
        "linear": _drop_keys(predictor, "shapes") | _drop_keys(support, "regions"),
        "terms": terms,
        "certificate": _drop_keys(certificate, "optimal"),
        "record": _migrate_metadata(record),
        "statistics": parts["statistics"],
        "edf": _infer_edf(design["columns"], predictor),
        "smearing": parts["smearing"],
        "overall": parts["overall"],
        "companion": migrate_covariance(parts["companion"], terms),
        "conformal": _migrate_conformal(parts["conformal"]),
        "cloud": None,
    }


def _migrate_arrays(data: Any) -> Any:
    """Format 1 put an array's values under the name of their type."""
    if isinstance(data, list):
        return [_migrate_arrays(entry) for entry in data]
    if not isinstance(data, dict):
        return data
    for dtype in _DTYPES:
        if data.keys() == {"shape", dtype}:
            return {"shape": data["shape"], "values": data[dtype]}
    return {key: _migrate_arrays(entry) for key, entry in data.items()}


def _drop_keys(data: Json, *keys: str) -> Json:
    return {key: entry for key, entry in data.items() if key not in keys}


def _migrate_conformal(conformal: Json | str) -> Json | str:
    return conformal if isinstance(conformal, str) else conformal | {"adds_mean": False}


def _infer_edf(columns: list[Json], predictor: Json) -> Json:
    """Count each term's nonzero coefficients as its edf. That of shaped terms was not saved."""
    column_terms = [column["term"] for column in columns]
    shaped = list(map(int, predictor["shapes"]))
    used = [term for term, value in zip(column_terms, predictor["coefficients"]["values"]) if value]
    indices = range(max([*column_terms, *shaped], default=-1) + 1)
    values = ["nan" if index in shaped else used.count(index) for index in indices]
    return {"shape": [len(values)], "values": values}


def _migrate_design(design: Json) -> Json:
    columns = [
        column | {"picks": [{"factor": text, "column": index} for text, index in column["picks"]]}
        for column in design["columns"]
    ]
    return _drop_keys(design, "graph") | {
        "formula": design["graph"],
        "columns": columns,
        "effects": _migrate_arrays(design["effects"]),
        "types": design.get("types", {}),
    }


def _migrate_function(function: Json) -> Json:
    if function["kind"] == "mean":
        return function | {"functions": list(map(_migrate_function, function["functions"]))}
    if function["kind"] == "planes":
        return _drop_keys(function, "planes") | function["planes"]
    return function


def _migrate_metadata(record: Json) -> Json:
    loss, collinearity = record["loss"]["name"], record["collinearity"]
    if loss in ("tweedie", "quantile"):
        loss += f"({record['loss']['parameter']!r})"
    collinearity = {
        "lost": [{"term": term, "name": name} for term, name in collinearity["lost"]],
        "groups": collinearity["groups"],
        "pinned": collinearity.get("pinned", []),
    }
    return _drop_keys(record, "paths") | {"loss": loss, "collinearity": collinearity}

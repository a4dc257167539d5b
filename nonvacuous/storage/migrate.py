"""Turning what earlier releases stored into today's format. No other code knows that they existed.

Each function takes JSON whose checksum has been checked. A key that it lacks gets the value that it had then,
so it never matches another value by being absent. Nothing is written back.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

FORMAT = 3
"""That of the run folders that are written today."""

Json = dict[str, Any]

_ERROR = {"name": "error", "maximum": 1}
# Format 1 is about the error on independent rows.
_NEW_IN_FORMAT_2: Json = {
    "risk": _ERROR,
    "unit": "example",
    "warnings": [],
    "classes": [],
    "capped": None,
    "beta": None,
}
_OPTIONAL_IN_FORMAT_2: Json = {
    "kl_by_layer": {},
    "details": {},
    **dict.fromkeys(["guessing_errors", "holdout_errors", "beta", "program", "member"]),
    **dict.fromkeys(["surrogate", "unlabelled", "disagreements"]),
}
_MODEL_FIELDS_NEW_IN_FORMAT_2: dict[str, Json] = {
    "MLP": {"centre": 0.0, "scale": 1.0},
    "FilterBank": {"colour": False, "mirror": False},
}
# Format 2 issued a certificate on dependent rows, with a warning in these words.
_VOID = re.compile("the bound is (then )?void")


def migrated_record(record: Json) -> Json:
    """The contents of `certificate.json`, in today's format."""
    if record["format"] == FORMAT:
        return record
    if record["format"] == 1:
        for key in record.keys() & _NEW_IN_FORMAT_2:
            raise ValueError(f"it has {key!r}, unlike format 1")
        record = record | _NEW_IN_FORMAT_2
    return _migrated_figures(record) | {"format": FORMAT}


def _migrated_figures(figures: Json) -> Json:
    migrated: Json = _OPTIONAL_IN_FORMAT_2 | figures | {"independent": False, "columns": []}
    migrated["void"] = any(map(_VOID.search, figures["warnings"]))
    if migrated["surrogate"] is not None:
        migrated["surrogate"] = _migrated_figures(migrated["surrogate"])
    return migrated


def migrated_settings(settings: Json) -> Json:
    """The settings that identify a run in its folder, finished or not."""
    if settings.keys() >= {"column", "start_variance"}:
        # It is a recipe of the paper's table.
        return {"draws": 0, "tapers": None, "start_deviation": None} | settings
    if settings.keys() >= {"model", "prior_steps", "warm_up_steps"} and settings["model"]:
        # It is a record or an ablation, which lists every field of its model.
        model = settings["model"]
        return settings | {"model": _MODEL_FIELDS_NEW_IN_FORMAT_2.get(model["name"], {}) | model}
    return settings


def migrated_checkpoint(
    header: Json, ours: Mapping[str, Any], features_hash: Callable[[], str | None]
) -> Json:
    """A checkpoint's header, to be compared with the settings of the job that would resume it.

    Args:
        header: As it was stored.
        ours: That job's settings.
        features_hash: Gives the hash of its precomputed features, if it has any.
    """
    if "device" in header:
        return header
    # Format 1 trained for the error, on rows that weigh alike.
    settings = {"risk": _ERROR, "rows' weights": False} | header["settings"]
    if "prior's rows" in settings:
        settings["groups"] = False
    # These only tell apart what its exact hashes of the prior and of the start cover too.
    settings |= {name: ours[name] for name in ("prior's structure", "start given") if name in ours}
    # It hashed precomputed features in place of the examples that gave them.
    if settings["data"] != ours["data"] and settings["data"] == features_hash():
        settings["data"] = ours["data"]
    return header | {"settings": settings, "sketches": {}, "device": None}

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
    "guessing_errors": None,
    "holdout_errors": None,
    "beta": None,
    "program": None,
    "member": None,
    "surrogate": None,
    "unlabelled": None,
    "disagreements": None,
}
_NEW_IN_FORMAT_3: Json = {
    "independent": False,
    "columns": [],
    "sketch": None,
    "means": [],
    "bernstein": None,
    "reference_loss": None,
    "distribution": None,
}
_MODEL_FIELDS_NEW_IN_FORMAT_2: dict[str, Json] = {
    "MLP": {"centre": 0.0, "scale": 1.0},
    "FilterBank": {"colour": False, "mirror": False},
}
_OWN_DATA_DEFAULTS: Json = {"risk": "error", "holdout": False}
_TASK_SETTINGS = ("column", "data", "seed")
# Format 2 issued a certificate on dependent rows, with a warning in these words.
_VOID = re.compile("the bound is (then )?void")


def migrated_record(record: Json) -> Json:
    """The contents of `certificate.json`, in today's format."""
    if record["format"] == FORMAT:
        return record
    if record.get("encoding") is not None:
        record = record | {"encoding": _migrated_schema(record["encoding"], record["notes"])}
    if record["format"] == 1:
        record = record | _NEW_IN_FORMAT_2
    if record["kind"] == "disagreement":
        # Format 2 stored the trained network as a declared prior, though nobody had declared it one.
        record = record | {"prior": record["prior"] | {"origin": "trained"}}
    return _migrated_figures(record) | {"format": FORMAT}


def _migrated_figures(figures: Json) -> Json:
    migrated = _OPTIONAL_IN_FORMAT_2 | figures | _NEW_IN_FORMAT_3
    migrated["void"] = any(_VOID.search(warning) for warning in figures["warnings"])
    if migrated["surrogate"] is not None:
        migrated["surrogate"] = _migrated_figures(migrated["surrogate"])
    return migrated


def _migrated_schema(encoding: Json, notes: Json) -> Json:
    """A table's schema, with options that read its file as the release that stored it did."""
    target = encoding.get("target")
    drops_rows = encoding.get("missing_labels") == "drop"
    return {
        "label": encoding.get("label"),
        "classes": encoding["classes"],
        "matching": "exact" if encoding["exact_labels"] else "value",
        "columns": [_migrated_column(column) for column in encoding["columns"]],
        "shape": encoding.get("shape"),
        "layout": _migrated_layout(encoding, notes),
        "decimal": encoding.get("decimal"),
        "group": encoding.get("group"),
        "dropped_labels": _no_labels(encoding["classes"]) if drops_rows else [],
        "target": None if target is None else _migrated_column(target),
    }


def _migrated_layout(encoding: Json, notes: Json) -> Json:
    layout = {key: encoding.get(key) for key in ("header", "skip", "charset", "delimiter", "sheet")}
    layout["raw_cells"] = True
    layout["stray_bytes"] = encoding.get("edition", 1) == 1
    # Format 2 names the character set that it found only in a sentence.
    found = re.match(r"The text is read as (?!utf)([\w-]+)", " ".join(notes.get("reading", [])))
    if found:
        layout["found_charset"] = found[1]
    return layout


def _migrated_column(column: Json) -> Json:
    if "values" in column:
        return column | {"type": "category", "matching": "value"}
    if column.get("date"):
        return column | {"type": "time", "form": column["date"]}
    return column | {"type": "number"}


def _no_labels(classes: list[str]) -> list[str]:
    """The cells that format 2 took for no label."""
    words = ["", "?", "nan", "#n/a", "<na>", "na", "n/a", "null", "\\n"]
    are_numbers = all(re.fullmatch(r"[^a-zA-Z]*\d[^a-zA-Z]*", name) for name in classes)
    return [*words, "-", ".", "none"] if are_numbers else words


def setting_names(notes: Json) -> list[str] | None:
    """The names of the notes that identify a finished run in its folder, or None if it has none."""
    if isinstance(notes.get("settings"), list):
        return list(notes["settings"])
    if isinstance(notes.get("recipe"), dict):
        return [name for name in (*_TASK_SETTINGS, "recipe") if name in notes]
    return None


def migrated_settings_file(contents: Json) -> Json:
    """The contents of an unfinished run's `settings.json`, which once held the recipe's fields unnested."""
    if "settings" in contents:
        return contents
    task = {name: value for name, value in contents.items() if name in _TASK_SETTINGS}
    recipe = {name: value for name, value in contents.items() if name not in _TASK_SETTINGS}
    recipe["name"] = recipe.pop("recipe")
    return {"format": FORMAT, "settings": task | {"recipe": recipe}}


def migrated_settings(settings: Json, examples_hash: Callable[[], str | None]) -> Json | None:
    """The settings that identify a run in its folder, finished or not. None if it cannot be identified.

    Args:
        settings: As they were stored.
        examples_hash: Gives the hash of the examples that the run has trained on, if it has begun to.
    """
    recipe = settings.get("recipe")
    if not isinstance(recipe, dict):
        return settings
    if recipe.get("name") == "own data" and "tune" not in recipe:
        recipe = _OWN_DATA_DEFAULTS | recipe
        # Format 1 made no choices on the prior's rows.
        recipe["tune"] = recipe.pop("edition", 1) > 1
        # Its hash of the data covered the schema too, in a form that is no longer written.
        data = examples_hash()
        return None if data is None else settings | {"data": data, "recipe": recipe}
    if "column" in settings and "start_variance" in recipe:
        # It is a recipe of the paper's table.
        recipe = {"draws": 0, "tapers": None, "start_deviation": None, "sgd_rate": None} | recipe
    elif recipe.keys() >= {"model", "prior_steps", "warm_up_steps"} and recipe["model"]:
        # It is a record or an ablation, which lists every field of its model.
        model = recipe["model"]
        recipe = recipe | {"model": _MODEL_FIELDS_NEW_IN_FORMAT_2.get(model["name"], {}) | model}
    return settings | {"recipe": recipe}


def migrated_checkpoint(
    header: Json, ours: Mapping[str, Any], features_hash: Callable[[], str | None]
) -> Json:
    """A checkpoint's header, to be compared with the settings of the job that would resume it.

    Args:
        header: As it was stored.
        ours: That job's settings.
        features_hash: Gives the hash of its precomputed features, if it has any.
    """
    if header["format"] >= FORMAT:
        return header
    settings = dict(header["settings"])
    # Both releases wrote `"format": 1` in a checkpoint, and only the second named its device.
    if "device" not in header:
        # Format 1 trained for the error, on rows that weigh alike.
        settings = {"risk": _ERROR, "rows' weights": False} | settings
        if "prior's rows" in settings:
            settings["groups"] = False
        # These only tell apart what its exact hashes of the prior and of the start cover too.
        settings |= {name: ours[name] for name in ("prior's structure", "start given") if name in ours}
        # It hashed precomputed features in place of the examples that gave them.
        if settings["data"] != ours["data"] and settings["data"] == features_hash():
            settings["data"] = ours["data"]
    # Catoni's β was a part of the traced loss, and another release's traces are not compared.
    if "beta" in ours:
        settings["beta"] = ours["beta"]
    return header | {"settings": settings, "drawn": {}, "device": None, "versions": None}

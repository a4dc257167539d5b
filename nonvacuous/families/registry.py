"""The families that a stored prior may belong to, besides the isotropic Gaussian."""

from collections.abc import Mapping
from typing import Any

from nonvacuous.core.errors import InputError
from nonvacuous.families.dropout import Dropout
from nonvacuous.families.family import ONE_FAMILY, Family
from nonvacuous.families.inherited import Inherited
from nonvacuous.families.scaled import Scaled
from nonvacuous.families.structured import Structured

FAMILIES = (Structured, Scaled, Dropout, Inherited)


def stored_family(description: Mapping[str, Any], arrays: Mapping[str, Any]) -> Family:
    """The family of the prior that was stored with this description and these arrays."""
    readings = [each.stored(description, arrays) for each in FAMILIES]
    found = [family for family in readings if family is not None]
    if len(found) > 1:
        raise InputError(ONE_FAMILY)
    return found[0] if found else Family()

"""The types and ranges of a certificate's fields, which `msgspec.convert` holds a stored one to."""

from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

# Above all that float32 weights can give, but low enough that no arithmetic on a figure overflows.
LARGEST = 1e300

# The ranges that a stored figure must lie in.
Whole = Annotated[int, Meta(ge=0, le=2**53)]
Positive = Annotated[int, Meta(ge=1, le=2**53)]
Signed = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
Amount = Annotated[float, Meta(ge=0, le=1e100)]
Loss = Annotated[float, Meta(ge=-1e100, le=1e100)]
Share = Annotated[float, Meta(ge=0, le=1)]
Total = Annotated[int, Meta(ge=-(2**53), le=2**53)] | Loss
"""A sum of losses. `check_possible` holds it to the risk's range."""


class _Array(TypedDict):
    shape: Annotated[list[Positive], Meta(max_length=32)]
    dtype: str


class ExampleFigures(TypedDict, total=False):
    shape: Annotated[list[Positive], Meta(max_length=32)]
    dtype: str
    leaves: dict[str, _Array]


class ClassFigures(TypedDict):
    label: Whole
    n: Whole
    errors: Total
    trials: Whole
    holdout_errors: Total | None


class BernsteinFigures(TypedDict):
    limit: Loss
    centre: Loss
    u: Share
    sample_mean: Loss
    lower: NotRequired[Loss]


class MemberFigures(TypedDict):
    of: str
    index: Annotated[int, Meta(ge=0)]
    settings: dict[str, Any]

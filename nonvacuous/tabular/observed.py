"""A table's columns as the checks for dependent rows see them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nonvacuous.storage.encoding import Categories, Encoding, Numbers
from nonvacuous.tabular.cells import (
    MISSING,
    TEXT,
    Texts,
    category,
    date_forms,
    distinct,
    is_number,
    mark_shown,
    numbers,
)
from nonvacuous.tabular.columns import Reader, sample_of
from nonvacuous.tabular.sources import Source
from nonvacuous.tabular.table import Table


class Observed(NamedTuple):
    """A named column, other than the label and the group. One that is no feature may still identify someone.

    Attributes:
        values: One for each row. For numbers and times (in any unit), float64, with NaN where one is missing.
            For text, integer codes from 0, one for each different value, with −1 where it is missing.
        is_time: Whether they are points in time.
        features: The columns of the network's input that encode it: `slice(0)` if it is left out.
    """

    name: str
    values: NDArray[Any]
    is_time: bool
    features: slice

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "i"

    @property
    def is_feature(self) -> bool:
        return bool(self.features.stop > (self.features.start or 0))


def observed_columns(source: Source, encoding: Encoding) -> Iterator[Observed]:
    """Read the columns one at a time. Arrays have no named columns."""
    if not isinstance(source, Table):
        return
    used, start = {}, 0
    for column in encoding.columns:
        used[source.find(column.name)] = column, slice(start, start + column.width)
        start += column.width
    others = source.places([name for name in (encoding.label, encoding.group) if name])
    reader = Reader(source, encoding.decimal, encoding.edition)
    for place, name in enumerate(source.names):
        if not name or place in others:
            continue
        column, features = used.get(place, (None, slice(0)))
        texts = source.columns[place]
        sample = [] if column else sample_of(texts)
        if sample and (forms := date_forms(sample)):
            column = Numbers(name, 0, 1, False, date=forms[0])
        if isinstance(column, Numbers):
            yield Observed(name, reader.values(place, column), column.date is not None, features)
        elif sample and all(map(is_number, sample)) and not isinstance(column, Categories):
            yield Observed(name, numbers(texts, mark_shown(sample) or ".")[0], False, features)
        else:
            yield Observed(name, _codes(texts), False, features)


def _codes(texts: Texts) -> NDArray[np.int32]:
    spellings, places = distinct(texts)
    keys = list(map(category, spellings))
    codes = np.where([key in MISSING for key in keys], -1, distinct(np.array(keys, TEXT))[1])
    return np.asarray(codes[places], np.int32)

"""The classical measure of a network's capacity, for comparison."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence


def vc_dimension(widths: Sequence[int]) -> int:
    """Bound the VC dimension of a ReLU network (Bartlett, Harvey, Liaw and Mehrabian 2019).

    It is L + (Σᵢ Wᵢ)·log₂(4eR·log₂(2eR)) for L layers, where Wᵢ counts the parameters up to layer i and
    R = Σᵢ i·(units in layer i).

    Args:
        widths: The number of units in each layer, from the input to the one output.

    Returns:
        The bound.

    >>> from nonvacuous.bounds.capacity import vc_dimension
    >>> vc_dimension((784, 600, 1)) // 10**6
    15
    """
    sizes = [(inputs + 1) * units for inputs, units in itertools.pairwise(widths)]
    r = sum(depth * units for depth, units in enumerate(widths))
    cumulative_sizes = sum(itertools.accumulate(sizes))
    return math.ceil(len(sizes) + cumulative_sizes * math.log2(4 * math.e * r * math.log2(2 * math.e * r)))

"""Finding the dense layers to which local reparameterisation applies exactly.

Given its input, the outputs of a layer with Gaussian weights are Gaussian. Drawing them is a fresh weight
draw only if those weights touch nothing else. That is read from the computation itself, so no way of sharing
a kernel can hide. Whatever is not recognised gets real weight draws.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from nonvacuous.proof.posterior import Slot


class DenseLayer(NamedTuple):
    """A kernel whose sole use is one product with a single vector, and the bias that is just added to it.

    Attributes:
        slot: Its parameters.
        equation: The position of the product among the equations.
        operand: Which of the product's two operands is the vector.
        first: The vector depends on the example alone, not on other parameters.
        last: The outputs are the logits.
    """

    slot: Slot
    equation: int
    operand: int
    first: bool
    last: bool


def dense_layers(jaxpr: Jaxpr, free: Collection[int]) -> tuple[DenseLayer, ...]:
    """The layers of a jaxpr from (parameters, one example) to logits, whose arguments `free` are drawn."""
    graph = Graph(jaxpr, free)
    found = [graph.layer(position) for position in graph.parameters]
    # In a product of two parameters either could count as the kernel, but the other must then be drawn.
    by_equation = {layer.equation: layer for layer in found if layer is not None}
    return tuple(by_equation[equation] for equation in sorted(by_equation))


class Graph:
    """A jaxpr, with the uses of each variable.

    Attributes:
        equations: The jaxpr's.
        output: The logits.
        parameters: The arguments that are drawn, by their positions. A frozen one is as good as a constant.
        uses: For each variable, the positions of the equations that read it, once for each time they do.
        random: The variables that depend on a drawn argument.
    """

    def __init__(self, jaxpr: Jaxpr, free: Collection[int]) -> None:
        self.equations = jaxpr.eqns
        self.output = jaxpr.outvars[0]
        self.parameters = {position: jaxpr.invars[position] for position in free}
        self.uses: dict[Var, list[int]] = defaultdict(list)
        self.random = set(self.parameters.values())
        for position, equation in enumerate(jaxpr.eqns):
            for operand in equation.invars:
                if isinstance(operand, Var):
                    self.uses[operand].append(position)
                    if operand in self.random:
                        self.random.update(equation.outvars)

    def layer(self, position: int) -> DenseLayer | None:
        """The dense layer whose kernel is this parameter, if it is one's."""
        kernel = self.parameters[position]
        if len(_shape(kernel)) != 2 or _size(kernel) == 0:
            return None

        # The kernel may be transposed, and is then used once, in a matrix product.
        transposed = False
        use = self.sole_use(kernel)
        while use is not None and use.primitive.name == "transpose":
            transposed ^= tuple(use.params["permutation"]) == (1, 0)
            kernel = use.outvars[0]
            use = self.sole_use(kernel)
        if use is None or use.primitive.name != "dot_general":
            return None

        # The other operand is one vector, and the product is in float32.
        side = 0 if use.invars[0] is kernel else 1
        vector = use.invars[1 - side]
        product = use.outvars[0]
        contracted, batched = use.params["dimension_numbers"]
        if batched[side] or len(contracted[side]) != 1:
            return None
        (axis,) = contracted[side]
        if _size(vector) != _shape(kernel)[axis] or not _is_float32(product):
            return None

        bias, outputs = self.bias_of(product)
        return DenseLayer(
            slot=Slot(position, bias, transposed ^ (axis == 1)),
            equation=self.uses[kernel][0],
            operand=1 - side,
            first=not (isinstance(vector, Var) and vector in self.random),
            last=self.reshaped(outputs) is self.output,
        )

    def bias_of(self, product: Var) -> tuple[int | None, Var]:
        """The position of a product's bias, and their sum; or None, and the product.

        A bias is a parameter of the product's size. Their sum must be the sole use of both.
        """
        use = self.sole_use(self.reshaped(product))
        if use and use.primitive.name == "add" and _size(use.outvars[0]) == _size(product):
            for position, bias in self.parameters.items():
                if _size(bias) == _size(product) and self.sole_use(self.reshaped(bias)) is use:
                    return position, use.outvars[0]
        return None, product

    def sole_use(self, variable: Var) -> JaxprEqn | None:
        """The equation that reads a variable, if it is read just once and is not returned."""
        uses = self.uses[variable]
        return self.equations[uses[0]] if len(uses) == 1 and variable is not self.output else None

    def reshaped(self, variable: Var) -> Var:
        """Follow the variable for as long as its sole use keeps its entries, in their order."""
        use = self.sole_use(variable)
        while use is not None and _keeps_entries(use):
            variable = use.outvars[0]
            use = self.sole_use(variable)
        return variable


def _keeps_entries(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "reshape":
        return equation.params["dimensions"] is None
    if name in ("squeeze", "broadcast_in_dim", "slice"):
        order = list(equation.params.get("broadcast_dimensions", ()))
        return _size(equation.outvars[0]) == _size(equation.invars[0]) and order == sorted(order)
    return False


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(variable.aval.shape)


def _size(variable: Any) -> int:
    return math.prod(_shape(variable))


def _is_float32(variable: Any) -> bool:
    return bool(variable.aval.dtype == np.float32)

"""Questions about a function or a value that JAX is tracing."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr


def holds_tracers(tree: Any) -> bool:
    """Whether a transformation such as `jit` has put a placeholder for any of the tree's arrays."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def depends_on_first_argument(function: Callable[..., Any], *arguments: jax.Array) -> bool:
    """Whether any step leads from the first argument to a result, even inside nested calls and loops."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    _, is_used = dce_jaxpr(jaxpr, [True for _ in jaxpr.outvars])
    return bool(is_used[0])

"""Spreading a job's examples over devices, on one host or on several that run the same program."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nonvacuous.core.errors import InputError

Tree = TypeVar("Tree")
DeviceList = Sequence[Any] | None
"""Devices from `jax.devices()`, or None for all of them."""


@dataclass(frozen=True)
class Devices:
    """Devices for data parallelism: each holds all the parameters, and takes a share of the rows.

    Noise is drawn for the whole batch and sharded with it, so no two shards see the same.
    """

    mesh: Mesh

    @classmethod
    def of(cls, devices: DeviceList) -> Self:
        """Check an argument `devices=`."""
        chosen = jax.devices() if devices is None else devices
        is_list = isinstance(chosen, list | tuple) and all(isinstance(each, jax.Device) for each in chosen)
        if not (is_list and 0 < len(chosen) == len(set(chosen))):
            raise InputError(f"devices must list distinct devices from jax.devices(), not {devices!r}.")
        hosts = {each.process_index for each in chosen}
        if hosts not in ({jax.process_index()}, set(range(jax.process_count()))):
            raise InputError("devices must all be this host's, or include some of every host.")
        return cls(Mesh(np.array(chosen), ("rows",)))

    @property
    def count(self) -> int:
        return int(self.mesh.size)

    @property
    def platform(self) -> str:
        return str(self.mesh.devices[0].platform)

    @property
    def description(self) -> str:
        return f"{self.count} x {self.mesh.devices[0].device_kind}"

    @property
    def spans_hosts(self) -> bool:
        return bool(self.mesh.is_multi_process)

    @property
    def leads(self) -> bool:
        """Whether this host is the one that reads and writes files."""
        return not self.spans_hosts or jax.process_index() == 0

    def replicate(self, tree: Tree) -> Tree:
        """Put a copy of the arrays on every device."""
        return self._put(tree, PartitionSpec())

    def shard(self, tree: Tree) -> Tree:
        """Give each device its share of the first axis, which must divide evenly."""
        return self._put(tree, PartitionSpec("rows"))

    def whole(self, tree: Tree) -> Tree:
        """`replicate` inside compiled code."""
        return self._constrain(tree, PartitionSpec())

    def split(self, tree: Tree) -> Tree:
        """`shard` inside compiled code, where the shares may be uneven."""
        return self._constrain(tree, PartitionSpec("rows"))

    def from_leader(self, arrays: list[Any], text: str) -> tuple[list[Any], str]:
        """The leading host's arrays and text, on every host. The arrays' shapes must already agree."""
        if not self.spans_hosts:
            return arrays, text
        encoded = text.encode()
        arrays, size = multihost_utils.broadcast_one_to_all((arrays, np.int32(len(encoded))))
        padded = np.frombuffer(encoded.ljust(size)[:size], np.uint8)
        received = np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8)
        return arrays, received.tobytes().decode()

    def check_same_on_all_hosts(self, facts: Mapping[str, object]) -> None:
        """Refuse arguments that differ between hosts. Each passing its own rows would make n untrue."""
        if not self.spans_hosts:
            return
        digests = [list(hashlib.sha256(repr(fact).encode()).digest()) for fact in facts.values()]
        by_host = multihost_utils.process_allgather(np.array(digests, np.int32))
        agreements = (by_host == by_host[0]).all(axis=(0, 2))
        for name, agrees in zip(facts, agreements, strict=True):
            if not agrees:
                raise InputError(f"Every host must pass the same arguments, but the {name} differs.")

    def _constrain(self, tree: Tree, spec: PartitionSpec) -> Tree:
        constrained: Tree = jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, spec))
        return constrained

    def _put(self, tree: Tree, spec: PartitionSpec) -> Tree:
        sharding = NamedSharding(self.mesh, spec)

        def put(array: Any) -> jax.Array:
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return with_keys_of(tree, jax.tree.map(put, to_host(tree)))


def to_host(tree: Tree) -> Tree:
    """Copy a tree to NumPy arrays, with each random key as its bits."""
    plain: Tree = jax.tree.map(
        lambda leaf: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf), tree
    )
    return plain


def with_keys_of(like: Tree, plain: Tree) -> Tree:
    """Undo what `to_host` did to the random keys of `like`."""

    def restore(original: Any, leaf: Any) -> Any:
        if not _is_key(original):
            return leaf
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(original))

    restored: Tree = jax.tree.map(restore, like, plain)
    return restored


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)

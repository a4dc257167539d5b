"""Saving a run in a folder, and loading it. Each file of arrays is held against its hash as it is read."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from nonvacuous.bounds.choice import InequalityChoice
from nonvacuous.core.errors import DamagedRunError, InputError
from nonvacuous.core.files import Folder, reading, write_whole
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.trees import Params, check_weights
from nonvacuous.deterministic.registry import KINDS
from nonvacuous.deterministic.surrogate import builds_on
from nonvacuous.distributions import Distribution, OwnPosterior
from nonvacuous.inputs.parameters import plain
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.kind import Kind, Networks, Subject, posterior_of
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.run import Run, Summary, is_about_its_subject
from nonvacuous.runs.arrays import (
    Arrays,
    leaf_names,
    pack_networks,
    pack_posterior,
    pack_prior,
    unpack_networks,
    unpack_posterior,
    unpack_prior,
    with_distribution,
)
from nonvacuous.runs.backbone import (
    WITHOUT_BACKBONE,
    Backbone,
    frozen_hashes,
    omissions,
)
from nonvacuous.runs.files import (
    CODE,
    NETWORK,
    POSTERIOR,
    PRIOR,
    SURROGATE,
    array_files,
    check_free,
    files_of,
    read_file,
    written_by_the_run,
)
from nonvacuous.runs.record import Outline, json_files, read_outline

# A file's length limits the sides of its arrays, except those of an empty one.
_MAX_WIDTH_IF_EMPTY = 1 << 20


def load(
    folder: Folder,
    *,
    like: Params | None = None,
    kind: Kind | None = None,
    inequality: InequalityChoice | None = None,
    backbone: Params | None = None,
    distribution: Distribution | None = None,
) -> Run:
    """Read a run folder, and check that it is as it was written. Only `verify` recomputes its figures.

    Args:
        folder: From `Run.save` or the command line.
        like: Parameters of the same structure. Only trees with more than dicts, lists and tuples need it.
            Without it, an Equinox module's arrays come back as a list, which `predict` takes too.
        kind: Your own kind, if the run is of one.
        inequality: Your own inequality, if the run has one. The run loads without it too.
        backbone: The frozen arrays, if the run was saved without them. Any others are refused.
        distribution: Your own distribution, if the posterior has one. Without it, that cannot be drawn from.

    Returns:
        The run.

    Raises:
        DamagedRunError: If a file is missing, unreadable or changed.

    >>> import tempfile, jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> model = nv.MLP(hidden=(8,))
    >>> prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(4,))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nv.deterministic.holdout(model, prior, (x, x[:, 0] > 0)).save(folder)
    ...     run = nv.load(folder)
    >>> model.apply(run.params, x).shape
    (1000, 1)
    """
    check_weights("like", like)
    outline = read_outline(Path(folder), kind, inequality, distribution=distribution)
    given = None if backbone is None else Backbone(backbone)
    if outline.surrogate is None:
        return _load(outline, like, given)
    # `like` is the network's. It serves the surrogate too if that has the same leaves.
    surrogate_like = like if has_leaves_of(outline.surrogate, like) else None
    return replace(_load(outline, like, None), surrogate=_load(outline.surrogate, surrogate_like, given))


def _load(outline: Outline, like: Params | None, backbone: Backbone | None) -> Run:
    run = read_run(outline, like, backbone)
    check_tree_is_known(outline, like)
    return run


def load_summary(
    folder: Folder, *, kind: Kind | None = None, inequality: InequalityChoice | None = None
) -> Summary:
    """Read a run's JSON files alone, and check that its bound follows from its other figures.

    Args:
        folder: A run folder, with or without its arrays.
        kind: Your own kind, if the run is of one.
        inequality: Your own inequality, if the run has one.

    Returns:
        The run's `certificate`, `history` and `notes`.

    >>> import tempfile, jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> model = nv.MLP(hidden=(8,))
    >>> prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(4,))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nv.deterministic.holdout(model, prior, (x, x[:, 0] > 0)).save(folder)
    ...     nv.load_summary(folder).certificate.n
    1000
    """
    return checked_outline(Path(folder), kind, inequality).summary


def checked_outline(folder: Path, kind: Kind | None, inequality: InequalityChoice | None) -> Outline:
    """A run's outline, if its bound follows from its other figures."""
    outline = read_outline(folder, kind, inequality)
    for each in outline.with_surrogate:
        if each.certificate.bound != each.certificate.implied_bound():
            raise DamagedRunError(f"{folder} is damaged: its bound does not follow from its other figures.")
    return outline


def write_run(run: Run, path: Path, overwrite: bool, backbone: Params | None) -> None:
    """Save a run, as `Run.save` describes. All that could refuse it comes before the first write."""
    _check_parts_belong_together(run)
    has_own_backbone = backbone is not None and run.surrogate is None
    contents = _contents(run, Backbone(backbone) if has_own_backbone else None)
    check_free(path, files_of(run.certificate.parts.kind), overwrite=overwrite)
    stale = set(written_by_the_run(path)) - contents.keys()
    of_old_surrogate = {name for name in stale if name.startswith(SURROGATE)}

    if run.surrogate is not None:
        if (path / SURROGATE).is_symlink():
            check_free(path, [SURROGATE], overwrite=overwrite)
        write_run(run.surrogate, path / SURROGATE, overwrite, backbone)
        write_whole(path, contents, stale - of_old_surrogate)
        return

    write_whole(path, contents, stale)
    if of_old_surrogate:
        # The folder stays if the user keeps other files in it.
        with contextlib.suppress(OSError):
            (path / SURROGATE).rmdir()


def _check_parts_belong_together(run: Run) -> None:
    certificate = run.certificate
    if not isinstance(certificate, Certificate):
        raise InputError(f"A run has one certificate, not a {type(certificate).__name__}. Save each apart.")
    if not is_about_its_subject(run):
        raise InputError("The certificate is about another posterior or network than the one given.")
    if not builds_on(certificate, None if run.surrogate is None else run.surrogate.certificate):
        raise InputError("The run's surrogate= must be the run that its certificate builds on.")
    built_in = KINDS.get(certificate.kind.lower())
    if built_in is not None and type(built_in) is not type(certificate.parts.kind):
        raise InputError(f"A built-in kind is named {certificate.kind!r}. Give yours another name.")


def _contents(run: Run, backbone: Backbone | None) -> dict[str, bytes]:
    """Each of the run's files by its name, with `certificate.json` last."""
    contents = {}
    stored_prior, prior_arrays = pack_prior(run.prior)
    weights = {PRIOR: prior_arrays}

    stored_posterior = None
    posterior = posterior_of(run.subject)
    if posterior is not None:
        stored_posterior, posterior_arrays = pack_posterior(posterior)
        contents[POSTERIOR] = safetensors.numpy.save(posterior_arrays)

    if isinstance(run.subject, Networks) and run.subject.code is not None:
        contents[CODE] = run.subject.code
    elif run.certificate.parts.kind.stored_as == "arrays":
        weights[NETWORK] = pack_networks(run.networks)

    omitted = {} if backbone is None else omissions(weights, run.prior, backbone)
    for file, arrays in weights.items():
        kept = {name: array for name, array in arrays.items() if name not in omitted.get(file, ())}
        contents[file] = safetensors.numpy.save(kept)
    return contents | json_files(run, stored_prior, stored_posterior, omitted)


def read_run(outline: Outline, like: Params | None, backbone: Backbone | None) -> Run:
    """Read a run's arrays, but not its surrogate's. Without `like`, parameters held in a class are a list."""
    if outline.omitted and backbone is None:
        raise InputError(f"{outline.path} cannot be opened. {WITHOUT_BACKBONE}")
    prior = _read_prior(outline, backbone)
    if like is not None:
        if not has_leaves_of(outline, like):
            names = leaf_names(plain(like))
            raise InputError(f"like has the leaves {names}, but the run {outline.record.prior.leaves}.")
        mean = jax.tree.unflatten(jax.tree.structure(plain(like)), jax.tree.leaves(prior.mean))
        prior = replace(prior, mean=mean)
    subject = _read_subject(outline, prior, backbone)
    return Run(outline.certificate, subject, outline.history, outline.record.notes, outline.record.encoding)


def has_leaves_of(outline: Outline, like: Params | None) -> bool:
    return like is not None and leaf_names(plain(like)) == outline.record.prior.leaves


def check_tree_is_known(outline: Outline, like: Params | None) -> None:
    """Refuse a run whose parameters could be read only as a list."""
    if like is None and outline.record.prior.tree is None:
        raise InputError(
            f"The parameters in {outline.path} are held in a class of their own. Pass some as like=."
        )


def absent_files(outline: Outline) -> list[str]:
    """The files of arrays that the folder lacks."""
    names = array_files(outline.certificate.parts.kind)
    return [name for name in names if not os.path.lexists(outline.path / name)]


def check_readable_files(outline: Outline, backbone: Backbone | None) -> None:
    """Check the hash of each file of arrays that is there, unless it needs a backbone that is not given."""
    readable = set(array_files(outline.certificate.parts.kind)) - set(absent_files(outline))
    if backbone is None:
        readable -= outline.omitted.keys()
    if PRIOR in readable:
        _read_prior(outline, backbone)
    if POSTERIOR in readable:
        _read_posterior(outline, outline.prior)
    if NETWORK in readable:
        _read_networks(outline, backbone)
    if CODE in readable:
        _read_code(outline)


def _read_subject(outline: Outline, prior: Prior, backbone: Backbone | None) -> Subject:
    kind = outline.certificate.parts.kind
    posterior = None
    if kind.has_posterior:
        posterior = _read_posterior(outline, prior)
        if not isinstance(posterior, OwnPosterior):
            with reading(outline.path / POSTERIOR):
                posterior.check()
        elif outline.distribution is not None:
            # A fault here is the given code's, and no damage to the folder.
            posterior = with_distribution(posterior, outline.distribution)
            posterior.check()
        if kind.stored_as == "posterior":
            return posterior

    if kind.stored_as == "code":
        code = _read_code(outline)
        with reading(outline.path / CODE):
            return Networks(prior, (kind.decode(outline.certificate, prior, code),), posterior, code)

    centre, structure = jax.tree.flatten(prior.mean)
    if kind.stored_as == "prior":
        with reading(outline.path / PRIOR):
            _check_hash(outline, "network", fingerprint(centre))
        return Networks(prior, (prior.mean,), posterior)

    networks = _read_networks(outline, backbone)
    with reading(outline.path / NETWORK):
        if any(_types_and_shapes(leaves) != _types_and_shapes(centre) for leaves in networks):
            raise ValueError("a network's arrays are not shaped like the prior's")
    return Networks(prior, tuple(jax.tree.unflatten(structure, leaves) for leaves in networks), posterior)


def _types_and_shapes(leaves: list[jax.Array]) -> list[object]:
    return [(leaf.dtype, leaf.shape) for leaf in leaves]


def _read_prior(outline: Outline, backbone: Backbone | None) -> Prior:
    arrays = _read_arrays(outline, PRIOR, backbone)
    with reading(outline.path / PRIOR):
        prior = unpack_prior(outline.record.prior, arrays)
        _check_hash(outline, "prior", prior.fingerprint())
    if backbone is not None and not outline.omitted:
        # A wrong backbone is refused even where the folder does not need one.
        backbone.find(frozen_hashes(prior))
    return prior


def _read_posterior(outline: Outline, prior: Prior) -> Posterior:
    assert outline.record.posterior is not None
    arrays = _read_arrays(outline, POSTERIOR, None)
    with reading(outline.path / POSTERIOR):
        posterior = unpack_posterior(
            outline.record.posterior, arrays, prior, outline.certificate.distribution
        )
        _check_hash(outline, "posterior", posterior.fingerprint())
    stated = outline.certificate
    return replace(posterior, grouped=stated.unit == "group", columns=stated.columns)


def _read_networks(outline: Outline, backbone: Backbone | None) -> list[list[jax.Array]]:
    stated = outline.certificate
    arrays = _read_arrays(outline, NETWORK, backbone)
    with reading(outline.path / NETWORK):
        networks = unpack_networks(arrays, outline.record.prior.leaves, stated.parts.kind.members(stated))
        _check_hash(outline, "network", fingerprint(jax.tree.leaves(networks)))
    return networks


def _read_code(outline: Outline) -> bytes:
    with reading(outline.path / CODE):
        code = read_file(outline.path / CODE)
        _check_hash(outline, "network", fingerprint([np.frombuffer(code, np.uint8)]))
    return code


def _read_arrays(outline: Outline, file: str, backbone: Backbone | None) -> Arrays:
    """A file's arrays, with any that it was saved without."""
    omitted = {} if backbone is None else backbone.find(outline.omitted.get(file, {}))
    with reading(outline.path / file):
        arrays = safetensors.numpy.load(read_file(outline.path / file))
        for name, array in arrays.items():
            if array.size == 0 and math.prod(filter(None, array.shape)) > _MAX_WIDTH_IF_EMPTY:
                raise ValueError(f"{name} is empty, but claims the shape {array.shape}")
            if not np.isfinite(array).all():
                raise ValueError(f"{name} is not finite")
    return {**omitted, **arrays}


def _check_hash(outline: Outline, name: str, digest: str) -> None:
    if digest != outline.certificate.hashes[name]:
        raise ValueError(f"the {name} does not have the hash that its certificate records")

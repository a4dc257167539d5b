"""A run: a certificate together with the posterior or the networks that it is about."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nonvacuous.core.errors import InputError
from nonvacuous.core.files import Folder
from nonvacuous.core.trees import NotWeights, Params
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.kind import Networks, Subject, hashes_of, posterior_of
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior

if TYPE_CHECKING:
    from nonvacuous.runs.schema import Schema


@dataclass(frozen=True, eq=False)
class Run(NotWeights):
    """A certificate with everything that it is about, as a run folder holds them.

    Attributes:
        certificate: The guarantee.
        subject: What it is about: a posterior, or what a function of `nonvacuous.deterministic` made.
        history: Training's estimates, epoch by epoch.
        notes: Whatever else the author stored, such as settings and test errors. None of it is certified.
        encoding: For a run on a table, how its columns became features and classes.
        surrogate: For the kind "disagreement", the run that it builds on.
    """

    certificate: Certificate
    subject: Subject = field(repr=False)
    history: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    notes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    encoding: Schema | None = field(default=None, repr=False)
    surrogate: Run | None = field(default=None, repr=False)

    @property
    def prior(self) -> Prior:
        """The prior that the subject is measured from."""
        return self.subject.prior

    @property
    def posterior(self) -> Posterior:
        """The stochastic network, or the distribution that the ordinary networks were drawn from."""
        posterior = posterior_of(self.subject)
        if posterior is None:
            raise InputError(f"A run of the kind {self.certificate.kind} has no posterior. Use its params.")
        if posterior.columns == self.certificate.columns:
            return posterior
        # If training was given an array and `certify` a frame, only the certificate has the columns' names.
        return replace(posterior, columns=self.certificate.columns)

    @property
    def networks(self) -> tuple[Params, ...]:
        """The parameters of a vote's members, or of the one ordinary network."""
        if not isinstance(self.subject, Networks):
            raise InputError("The run is about a stochastic network. Use its posterior, with nv.predict.")
        return self.subject.networks

    @property
    def params(self) -> Params:
        """The parameters of the ordinary network that is certified."""
        if len(self.networks) > 1:
            kind = self.certificate.kind
            raise InputError(f"The run is about a {kind}. Use its networks, with deterministic.predict.")
        return self.networks[0]

    def save(self, folder: Folder, *, overwrite: bool = False, backbone: Params | None = None) -> None:
        """Write the run's files. Other files in the folder are left alone.

        Args:
            folder: It is made if it does not exist.
            overwrite: Replace a run that the folder holds, with its report, plot and surrogate. A file that
                no run wrote is never replaced.
            backbone: Any pytree or module that holds all the prior's frozen arrays, which you keep
                elsewhere. Only their hashes are then stored, and `load` and `verify` ask for them. In a run
                with a surrogate, they are the surrogate's.

        >>> import tempfile, jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).normal(size=(1000, 4))
        >>> model = nv.MLP(hidden=(8,))
        >>> prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(4,))
        >>> run = nv.deterministic.holdout(model, prior, (x, x[:, 0] > 0))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run.save(folder)
        ...     nv.load(folder).certificate == run.certificate
        True
        """
        from nonvacuous.runs.folder import write_run

        write_run(self, Path(folder), overwrite, backbone)

    def weights_to_pass(self) -> str:
        if not isinstance(self.subject, Networks):
            return "run.posterior.mean, or one draw, run.posterior.sample(key)"
        return "run.params" if len(self.networks) == 1 else "one of run.networks"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What IPython shows at a prompt."""
        printer.text(str(self.certificate))

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return self.certificate._repr_html_()


class Summary(NamedTuple):
    """A run without its arrays. The fields are those of `Run`."""

    certificate: Certificate
    history: Sequence[Mapping[str, Any]]
    notes: Mapping[str, Any]


def is_about_its_subject(run: Run) -> bool:
    """Whether the run's certificate was made for this very prior, posterior and networks."""
    certificate = run.certificate
    if certificate.hashes != {"data": certificate.hashes["data"], **hashes_of(run.subject)}:
        return False
    # A prior's hash leaves out its grid and its candidates, which show in the selection cost.
    posterior = posterior_of(run.subject)
    grid_index = None if posterior is None else posterior.grid_index()
    cost = certificate.parts.selection_cost(run.prior, grid_index, certificate.details)
    return cost <= certificate.selection_cost + 1e-9 and certificate.candidates == run.prior.candidates

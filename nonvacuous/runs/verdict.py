"""The outcome of `verify`, and how it is printed."""

from dataclasses import dataclass
from typing import Any, Literal

from nonvacuous.checks.rechecks import INDEPENDENCE, Check
from nonvacuous.proof.certificate import Certificate
from nonvacuous.wording.assumptions import listed
from nonvacuous.wording.summary import cautions

OF_SURROGATE = "Surrogate's "
"""What the names of a surrogate's checks begin with."""


@dataclass(frozen=True)
class Verification:
    """The outcome of `verify`. It is truthy only if every check ran and passed.

    Attributes:
        checks: Each has a `name`, a `detail`, and `passed`, which is None if it could not run.
        certificate: What the folder states, unless it could not be read.
        assumptions: Those that follow from the kind and the prior, and any others that the folder states.
        supplied: Which of the model, kind, inequality and own risk the caller gave. No hash covers those.
        warnings: The certificate's.
    """

    checks: tuple[Check, ...]
    certificate: Certificate | None
    assumptions: tuple[str, ...] = ()
    supplied: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def status(self) -> Literal["verified", "partial", "failed"]:
        """One of "verified", "failed", and "partial" if no check failed but one could not run."""
        outcomes = {check.passed for check in self.checks}
        if False in outcomes:
            return "failed"
        return "partial" if None in outcomes else "verified"

    def __bool__(self) -> bool:
        return self.status == "verified"

    def __str__(self) -> str:
        shown = list(self.checks)
        if self._is_void:
            # A void bound's arithmetic may be right, but its number must not be read as a guarantee.
            shown = [check for check in shown if not (check.passed and "Bound" in check.name)]
        return "\n".join([*map(str, shown), *cautions(self.warnings), self._verdict()])

    __repr__ = __str__

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))

    @property
    def _is_void(self) -> bool:
        return INDEPENDENCE in self._names_with(None)

    def _names_with(self, outcome: bool | None) -> set[str]:
        """The names of the checks with this outcome, whether they are the run's or its surrogate's."""
        return {check.name.removeprefix(OF_SURROGATE) for check in self.checks if check.passed is outcome}

    def _verdict(self) -> str:
        if self.status == "failed":
            return f"{self._cause_of_failure()} Verification failed."
        if self._is_void:
            return "Verified only in part: the data speaks against an assumption, so there is no guarantee."
        if self.status == "partial" or self.certificate is None:
            return "Verified only in part."
        conditions = []
        if "Split" in self._names_with(True):
            conditions.append("the prior learnt from its own rows alone")
        if self.certificate.surrogate is not None:
            conditions.append("neither network saw the unlabelled inputs")
        verdict = f"Verified, if {' and '.join(conditions)}." if conditions else "Verified."
        return f"{verdict} {self.certificate.guarantee}\n{listed(self.assumptions)}"

    def _cause_of_failure(self) -> str:
        failed = self._names_with(False)
        if failed == {"Hashes"}:
            return "The folder is damaged, so its certificate could not be checked."
        if failed == {"Data"}:
            return "The certificate is not about these examples."
        cause = "The files are intact, but what the certificate states was found false."
        if self.supplied:
            cause += f" Or the {' or '.join(self.supplied)} that was passed is not the one certified."
        return cause

"""Estimators for scikit-learn that certify themselves. Importing this package needs the extra "sklearn".

They take the steps of `nonvacuous certify`, and certify one ordinary network, so `predict` is repeatable
and is what was certified. The bound needs rows that nothing has seen, so they refuse to follow a fitted step
of a Pipeline, and take such steps as `preprocessor=`.
"""

from nonvacuous.core.errors import InputError

try:
    from nonvacuous.sklearn.base import DriftWarning
    from nonvacuous.sklearn.estimators import CertifiedClassifier, CertifiedRegressor
except ImportError as error:
    raise InputError("These estimators need scikit-learn: pip install 'nonvacuous[sklearn]'") from error

__all__ = ["CertifiedClassifier", "CertifiedRegressor", "DriftWarning"]

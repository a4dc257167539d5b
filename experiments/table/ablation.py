"""From an isotropic prior to that of the recipe `structured`. Each row adds one thing to the row before."""

from dataclasses import replace

import nonvacuous as nv
from experiments.records.settings import Record
from nonvacuous.recipes import RECIPES

_STRUCTURED = RECIPES["structured"]
_TAPER = (_STRUCTURED.tapers or ())[0]

_OPTIMISER = Record(
    "optimiser",
    "Adam on the smoothed error",
    "binary-mnist",
    nv.MLP(),
    candidates=_STRUCTURED.candidates,
    steps=6600,
)
_BASIS = replace(_OPTIMISER, name="basis", label="+ the eigenbasis", directions=128)

ABLATION = (
    _OPTIMISER,
    _BASIS,
    replace(_BASIS, name="layers", label="+ a variance for each layer", structure={}),
    replace(
        _BASIS, name="spectrum", label="+ the spectrum", structure={"Dense_0": replace(_TAPER, units=None)}
    ),
    replace(_BASIS, name="units", label="+ the unit profile", structure={"Dense_0": _TAPER}),
)

from .coding import decode as decode
from .compressed import occam as occam
from .drawn import single_draw as single_draw
from .held_out import holdout as holdout
from .prediction import predict as predict
from .spectral_margin import margin as margin
from .surrogate import disagreement as disagreement
from .voting import vote as vote

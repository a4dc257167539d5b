from .coding import decode as decode
from .functions import disagreement as disagreement
from .functions import holdout as holdout
from .functions import margin as margin
from .functions import occam as occam
from .functions import predict as predict
from .functions import single_draw as single_draw
from .functions import vote as vote

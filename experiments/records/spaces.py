"""The search spaces that the data-free records were tuned in, with all their values. A record is a member.

A space is committed before any member is tried on the bound's examples, and is not narrowed afterwards.
The two for grey images are exceptions. Only the number of each choice's values was fixed before their
tuning, so they are charged far above their size.
"""

import math

import nonvacuous as nv

_WIDTHS = (0.5, 0.6, 0.7, 0.8, 1.0, 1.2, 1.5, 2.0)
_SETS_OF_WIDTHS = (
    (),
    *((each,) for each in _WIDTHS),
    *((each, 2 * each) for each in _WIDTHS),
    (0.6, 1.2, 2.4),
)
_WEIGHTS = (0, 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2)
_STRIDES = (2, 3, 4, 5, 6, 8, 10, 16, 32)

# It covers both spaces for grey images 2⁹ times over, for the tasks, the priors' grids and a margin.
TUNED_ON_MNIST = 2**64

GREY_BANKS = nv.SearchSpace(
    "filter banks for MNIST and Fashion-MNIST",
    {
        "straightening": ("none", "centre", "centre and slant", "centre, slant and size"),
        "directions": range(2, 33, 2),
        "edges": _SETS_OF_WIDTHS[1:17],
        "ridges": _SETS_OF_WIDTHS[:16],
        "sharpening": (1, 2, 4, 8),
        "second-order edges": ((), (1.0,), (2.0,), (1.0, 2.0)),
        "stride": range(1, 9),
        "pooling width": (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1, 1.25),
        "power": (0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1),
        "length": (None, 1, 2, 3, 4, 6, 8, 16),
        "centring": ("none", "all", "each kind", "each position"),
        "weight of edges": _WEIGHTS,
        "weight of ridges": _WEIGHTS,
        "weight of pixels": _WEIGHTS,
        "gamma": (0.25, 0.5, 0.75, 1),
        "hidden width": range(0, 256, 4),
        "pieces": range(1, 33),
    },
    least=TUNED_ON_MNIST,
)

_LAYER = {"filters": range(64), "size": range(2, 10), "stride": range(1, 5), "pooling": range(1, 5)}
SMALL_CNNS = nv.SearchSpace(
    "small CNNs for MNIST",
    {
        **{f"{which} {name}": values for which in ("first", "second") for name, values in _LAYER.items()},
        "hidden width": range(0, 256, 4),
    },
    least=TUNED_ON_MNIST,
)

COLOUR_BANKS = nv.SearchSpace(
    "filter banks for CIFAR-10",
    {
        "edges": _SETS_OF_WIDTHS,
        "ridges": _SETS_OF_WIDTHS,
        "colour edges": _SETS_OF_WIDTHS,
        "second-order edges": _SETS_OF_WIDTHS,
        "directions": (4, 8, 12, 16),
        "sharpening": (1, 2, 4, 8),
        "contrast normalisation": (0, 0.25, 0.5, 0.75, 1),
        "hues": (4, 6, 8),
        "stride": _STRIDES,
        "colour stride": _STRIDES,
        "second-order stride": _STRIDES,
        "pooling width": (0.4, 0.5, 0.6, 0.8),
        "power": (0.25, 0.375, 0.5, 0.75, 1),
        "weight of ridges": _WEIGHTS,
        "weight of colour edges": _WEIGHTS,
        "weight of hues": _WEIGHTS,
        "weight of brightness": _WEIGHTS,
        "weight of second-order edges": _WEIGHTS,
        "weight of polarity": _WEIGHTS,
        "weight of the mean over directions": _WEIGHTS,
        "centring": ("all", "each kind"),
        "mirror": ("none", "mean", "mean and difference", "highest score"),
        "gamma": (0.5, 0.75, 1),
        "pieces": (1, 2, 3, 4, 6, 8),
    },
)

IMAGE_ENCODERS = nv.SearchSpace(
    "heads on image encoders",
    {
        "backbone": ("facebook/dinov2-small", "facebook/dinov2-base"),
        "size": (112, 140, 168, 224),
        "pieces": (1, 2),
    },
)

# The gain and the rank 0, which is no adapter, were added after a first trial. Hence the higher charge.
TEXT_ENCODERS = nv.SearchSpace(
    "adapters in text encoders",
    {
        "backbone": ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"),
        "length": (32, 48),
        "rank": (0, 1, 2),
        "layers": (1, 2),
        "gain": (1, 0.1, 0.01, 0.001),
    },
    least=1024,
)

_VECTORS = (
    *("first_norm.weight", "first_norm.bias", "attention.bias", "mixed.bias"),
    *("second_norm.weight", "second_norm.bias", "widened.bias", "narrowed.bias"),
    *("norm.weight", "norm.bias", "first position", "later positions"),
)
# The library's default subspace was chosen in this space, in two trials on Banking77. The size 768 was added
# for the second. Hence the higher charge.
SUBSPACES = nv.SearchSpace(
    "subspaces of GPT-2",
    {
        **dict.fromkeys(_VECTORS, (0, 16, 32, 64, 128, 256, 512, 768, 1024, 2048)),
        "a norm's bias is scaled by its gain": (False, True),
        "length": (20, 24, 32, 48, 64, 256, 320, 384),
        "end token": (False, True),
    },
    least=2**50,
)


def member_of(bank: nv.FilterBank) -> nv.Member:
    """A filter bank's place in its search space. The choices that are no argument of it are its constants."""
    shared = {
        "directions": 8,
        "sharpening": 4,
        "edges": [bank.edges],
        "stride": bank.stride,
        "weight of ridges": 1,
        "gamma": bank.gamma,
        "pieces": bank.pieces,
    }
    if not bank.colour:
        grey = {
            "straightening": "centre, slant and size" if bank.upright else "none",
            "ridges": [bank.ridges],
            "second-order edges": [],
            "pooling width": 0.6,
            "power": 0.375,
            "length": 4,
            "centring": "all",
            "weight of edges": 1,
            "weight of pixels": 0,
            "hidden width": 0,
        }
        return GREY_BANKS.member(**shared, **grey)
    # Colours and second-order edges are pooled at half as many positions along each side.
    positions = 32 // bank.stride
    coarse = bank.stride * positions / math.ceil(positions / 2)
    colour = {
        "ridges": [bank.ridges, 2 * bank.ridges],
        "colour edges": [1],
        "second-order edges": [1, 2],
        "contrast normalisation": 0,
        "hues": 4,
        "colour stride": coarse,
        "second-order stride": coarse,
        "pooling width": 0.5,
        "power": 0.25,
        "weight of colour edges": 1.4,
        "weight of hues": 1.4,
        "weight of brightness": 1,
        "weight of second-order edges": 1,
        "weight of polarity": 1,
        "weight of the mean over directions": 1,
        "centring": "each kind",
        "mirror": "mean" if bank.mirror else "none",
    }
    return COLOUR_BANKS.member(**shared, **colour)

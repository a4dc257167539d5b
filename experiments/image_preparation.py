"""Record how Hugging Face's Transformers prepares images, for the tests to hold our encoders to.

python experiments/image_preparation.py --out tests/fixtures/encoders

It needs transformers and Pillow, and not this package.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers

_SQUARE = {"height": 8, "width": 8}
_CROPPED: dict[str, Any] = {
    "size": {"shortest_edge": 11},
    "crop_size": _SQUARE,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.2, 0.25],
}
CASES: list[tuple[tuple[int, int], dict[str, Any]]] = [
    ((17, 30), _CROPPED),
    ((7, 5), _CROPPED | {"resample": 2, "rescale_factor": 0.003}),
    ((17, 30), _CROPPED | {"size": _SQUARE, "do_center_crop": False, "do_normalize": False}),
]


def prepared(shape: tuple[int, int], declared: dict[str, Any]) -> dict[str, Any]:
    image = np.random.default_rng(0).integers(256, size=(*shape, 3)).astype(np.uint8)
    (pixels,) = transformers.BitImageProcessorPil(**declared)(image)["pixel_values"]
    channels_last = np.asarray(pixels, np.float64).transpose(1, 2, 0)
    return {"shape": shape, "declared": declared, "pixels": channels_last.round(6).tolist()}


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps(prepared(shape, declared)) for shape, declared in CASES]
    (out / "pixels.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/encoders"), help="default: runs/encoders")
    main(parser.parse_args().out)

"""Recompute a language model's record with PyTorch and Transformers, and none of the library's code.

    pip install torch transformers
    python -m experiments.records.recheck_language results/records/banking77-lm banking_data/train.csv

It follows docs/run-folder.md, prints each figure beside the stated one, and writes them to recheck.json in
the run's folder. The exit status is 1 if any disagrees.
"""

import argparse
import csv
import hashlib
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import transformers

from experiments.records import language_bounds

_TOKENS_AT_ONCE = 600
_ARRAYS = ("shift", "log_ratio", "basis")
# The pairs of a centre and a u that Bernstein's inequality chooses from.
_BERNSTEIN_GRID = 1024
# The names that Transformers gives to the parts of a layer.
_MODULES = {
    "first_norm": "ln_1",
    "attention": "attn.c_attn",
    "mixed": "attn.c_proj",
    "second_norm": "ln_2",
    "widened": "mlp.c_fc",
    "narrowed": "mlp.c_proj",
}


def read_texts(path: Path) -> list[str]:
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return [row["text"] for row in csv.DictReader(file)]
        return [f"{row['question']}\n{row['answer']}" for row in map(json.loads, file)]


def adapt(model: Any, coordinates: dict[str, Any]) -> None:
    """Move a Transformers model to this point of the subspace."""
    body = model.transformer
    changes = []
    for name, point in coordinates.items():
        if name == "first position":
            vectors = [body.wpe.weight.data[0]]
            units = [1]
        else:
            part, leaf = name.split(".")
            modules = (
                [body.ln_f] if part == "norm" else [layer.get_submodule(_MODULES[part]) for layer in body.h]
            )
            vectors = [getattr(module, leaf).data for module in modules]
            units = [module.weight.data.clone() if part.endswith("norm") else 1 for module in modules]
        words = np.frombuffer(hashlib.shake_256(name.encode()).digest(8 * sum(map(len, vectors))), "<u8")
        entries = point[np.argsort(words, kind="stable") % len(point)] * np.where(words % 2, 1, -1)
        for vector, unit, row in zip(vectors, units, entries.reshape(len(vectors), -1), strict=True):
            changes.append((vector, unit * torch.tensor(row, dtype=torch.float32)))
    for vector, change in changes:
        vector += change


def log_probabilities(model: Any, y: Any) -> Any:
    """Documents of one length go together, so there is no padding."""
    lengths = (y >= 0).sum(axis=1)
    scores = np.zeros(y.shape)
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        for batch in np.array_split(rows, math.ceil(len(rows) * length / _TOKENS_AT_ONCE)):
            tokens = torch.tensor(y[batch, :length])
            starts = torch.full((len(batch), 1), model.config.bos_token_id)
            with torch.no_grad():
                logits = model(torch.hstack([starts, tokens[:, :-1]])).logits
            scores[batch, :length] = logits.log_softmax(dim=2).gather(2, tokens[..., None])[..., 0].numpy()
    return scores


def drawn_point(folder: Path, stated: Any) -> tuple[dict[str, Any], float]:
    """The stored network's coordinates, and ln(dQ/dP) there, from the two Gaussian densities."""
    network = safetensors.numpy.load_file(folder / "network.safetensors")
    posterior = safetensors.numpy.load_file(folder / "posterior.safetensors")
    prior = stated["prior"]
    coordinates = {}
    log_ratio = 0.0
    for number, block in enumerate(stated["posterior"]["blocks"]):
        leaf = prior["leaves"][block["weights"]]
        (layer,) = (at for at, each in enumerate(prior["layers"]) if block["weights"] in each["leaves"])
        log_variance = prior["grid"]["top"] - stated["posterior"]["grid_index"][layer] * prior["grid"]["step"]
        coordinates[leaf.split("/")[2]] = network[f"0/{leaf}"].ravel()
        u, rho, basis = (posterior[f"{number}/{name}"].astype(float) for name in _ARRAYS)
        # The basis is square, so this only rotates the whitened point.
        z = np.linalg.solve(basis, network[f"0/{leaf}"].astype(float) / math.exp(log_variance / 2))
        log_ratio += float(np.sum(z**2 - (z - u) ** 2 / np.exp(rho) - rho) / 2)
    return coordinates, log_ratio


def recheck(folder: Path, texts: list[str]) -> dict[str, tuple[float, float]]:
    """Each figure as it is computed here, and as it is stated."""
    stated = json.loads((folder / "certificate.json").read_bytes())
    name = stated["prior"]["pretrained"]["name"]
    length = stated["risk"]["of"]["outputs"][0]
    y = np.full((len(texts), length), -1)
    for row, tokens in enumerate(transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]):
        y[row, : min(len(tokens), length)] = tokens[:length]

    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    of_base = log_probabilities(model, y)
    coordinates, log_ratio = drawn_point(folder, stated)
    adapt(model, coordinates)
    smoothing = stated["risk"]["of"]["smoothing"]
    losses = language_bounds.excess_losses(log_probabilities(model, y), of_base, y, smoothing)

    # A layer chooses its variance, and whether to have each of two tapers. These have neither.
    of_a_layer = math.log(stated["prior"]["grid"]["size"] * 2 * 2)
    cost = math.log(stated["candidates"]) + len(coordinates) * of_a_layer + math.log(_BERNSTEIN_GRID)
    record = stated["bernstein"]
    bound = language_bounds.bernstein_at(
        losses, -math.log(smoothing), record["centre"], record["u"], log_ratio + cost, stated["delta"]
    )
    ours = {
        "n": len(texts),
        "reference_loss": float(-np.mean(of_base, axis=1, where=y >= 0).mean()),
        "empirical_error": float(losses.mean()),
        "kl": log_ratio,
        "selection_cost": cost,
        "bound": bound,
    }
    return {key: (value, stated[key]) for key, value in ours.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="the run folder")
    parser.add_argument("texts", type=Path, help="its training file")
    options = parser.parse_args()
    figures = recheck(options.run, read_texts(options.texts))
    for name, (ours, stated) in figures.items():
        print(f"{name:16}{ours:14.6f}, stated {stated:.6f}")
    contents = {"transformers": transformers.__version__} | {
        name: ours for name, (ours, _) in figures.items()
    }
    (options.run / "recheck.json").write_text(json.dumps(contents, indent=2) + "\n")
    return (
        0
        if all(math.isclose(ours, stated, abs_tol=5e-4, rel_tol=1e-5) for ours, stated in figures.values())
        else 1
    )


if __name__ == "__main__":
    sys.exit(main())

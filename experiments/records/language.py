"""Prove that distilgpt2, fine-tuned on Banking77 or GSM8K, beats its base.

    python -m experiments.records.language --banking-dir DIR --gsm8k-dir DIR

Each run goes to OUT/NAME/, with its comparisons in comparisons.json. The same command resumes, and keeps what
is finished. OUT/language.md is written anew from all the runs there.
"""

import argparse
import csv
import hashlib
import io
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import nonvacuous as nv
from experiments import shared
from experiments.records import language_bounds
from experiments.records.spaces import SUBSPACES
from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.pretrained import LanguageModel, TunedModel
from nonvacuous.progress import Progress, display

BASE = "distilbert/distilgpt2"
SEED = 0
COMPARISONS = "comparisons.json"
_HOLDOUT_RATE = 0.02
_HOLDOUT_SHARES = np.arange(1, 20) / 20
# The standard deviation of a document's excess, in the trial that chose the subspace.
_SPREAD = 0.36


def _queries(text: str) -> list[str]:
    return [row["text"] for row in csv.DictReader(io.StringIO(text))]


def _problems(text: str) -> list[str]:
    return ["{question}\n{answer}".format(**json.loads(line)) for line in text.split("\n") if line]


class Record(NamedTuple):
    """A text, and the settings of its run.

    Attributes:
        option: The command line's name for the folder of its files.
        files: The SHA-256 of its training file and of its test file, with Unix line ends, by their names.
        parse: From a file's text to its documents.
        holdout_batch_size: That which `finetune` comes to. It is fixed here, so no tested document sets it.
        independent: Our word that the documents are independent, where the file's order speaks against it.
    """

    option: str
    files: dict[str, str]
    parse: Callable[[str], list[str]]
    length: int
    dimensions: int
    steps: int
    holdout_batch_size: int
    independent: bool = False

    def texts(self, folder: str | None) -> list[list[str]]:
        """The training texts, and the test texts."""
        found = []
        for name, sha256 in self.files.items():
            if folder is None or not Path(folder, name).is_file():
                raise nv.InputError(f"--{self.option}-dir must be a folder with {name}.")
            contents = Path(folder, name).read_bytes().replace(b"\r\n", b"\n")
            if hashlib.sha256(contents).hexdigest() != sha256:
                raise nv.InputError(
                    f"{Path(folder, name)} is damaged, or is another file: its checksum differs."
                )
            found.append(self.parse(contents.decode()))
        return found


RECORDS = {
    # From the folder banking_data/ of PolyAI-LDN/task-specific-datasets on GitHub.
    "banking77-lm": Record(
        "banking",
        {
            "train.csv": "c13c6d140f3072e184179261fe8204a9094b9fa3b021bcc4ddb3174ee36eea83",
            "test.csv": "e10f6bc95fe4e3eb5e8060f60f09aee8b17d03f23ce0047d9511e8003c26c808",
        },
        _queries,
        length=32,
        dimensions=3328,
        steps=900,
        holdout_batch_size=17,
        # The file is sorted by the 77 intents, so the library finds that neighbouring queries are related.
        independent=True,
    ),
    # From the folder grade_school_math/data/ of openai/grade-school-math on GitHub.
    "gsm8k-lm": Record(
        "gsm8k",
        {
            "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
            "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
        },
        _problems,
        length=256,
        dimensions=3328,
        steps=300,
        holdout_batch_size=2,
    ),
}


def make(record: Record, texts: list[list[str]], folder: Path, cache: str, progress: Progress) -> None:
    train, test = texts
    base = nv.pretrained.load(BASE)
    # Without the token that ends a text, no gain comes from learning where the texts stop.
    documents = base.documents(train, length=record.length, end=False)
    run = nv.finetune(
        base,
        documents,
        key=jax.random.key(SEED),
        dimensions=record.dimensions,
        steps=record.steps,
        candidates=SUBSPACES.candidates,
        out=folder,
        cache=cache,
        progress=progress,
        independent=record.independent,
    )
    y = documents[1]
    of_base = base.log_probabilities(documents, cache=cache)
    of_tuned = base.log_probabilities(documents, run.params, cache=cache)
    stated = run.certificate
    nats = stated.kl + stated.selection_cost
    comparisons = {
        "published_method": language_bounds.hoeffding(
            of_tuned, y, base.config.vocab_size, nats, stated.delta
        ),
        "holdout": holdout(base, record, documents, of_base, stated, cache, progress),
        # The test set is read only now, when nothing is left to choose.
        "test": on_the_test_set(TunedModel(base, run), test, cache, progress),
    }
    shared.write(folder, {COMPARISONS: json.dumps(comparisons, indent=2) + "\n"})


def holdout(
    base: LanguageModel,
    record: Record,
    documents: Any,
    of_base: Any,
    stated: nv.Certificate,
    cache: str,
    progress: Progress,
) -> dict[str, float]:
    """Train the same subspace without a prior, for as many steps, and bound its gain on other documents."""
    x, y = documents
    batch_size = record.holdout_batch_size
    order = np.random.default_rng(SEED).permutation(len(y))
    share = fair_share(y[order], record.dimensions, math.log(stated.candidates / stated.delta))
    # Documents that training has no time to read are of more use in the test.
    size = min(int(share * len(y)), record.steps * batch_size)
    training, held_out = np.split(order, [size])
    # As in the record, training cuts the longest quarter short.
    cut = int(np.quantile((y[training] >= 0).sum(axis=1), 0.75))
    epochs = round(record.steps * batch_size / size)
    params, _ = nv.train(
        *base.adapted(record.dimensions),
        (x[training, :cut], y[training, :cut]),
        key=jax.random.key(SEED),
        risk=nv.risks.log_loss(),
        optimizer=nv.cosine_adam(epochs * math.ceil(size / batch_size), _HOLDOUT_RATE, b2=0.99),
        epochs=epochs,
        batch_size=batch_size,
        checkpoint=Path(cache, f"{record.option}-holdout"),
        progress=progress,
    )
    of_tuned = base.log_probabilities((x[held_out], y[held_out]), params, cache=cache, progress=progress)
    bound = language_bounds.bernstein(
        of_tuned, of_base[held_out], y[held_out], math.log(stated.candidates), stated.delta
    )
    return {"trained_on": size, "tested_on": len(held_out), "bound": bound}


def fair_share(y: Any, dimensions: int, nats: float) -> float:
    """The share to train a holdout on, from the first documents' lengths alone. Pilots would take too long.

    By Akaike's rule, fitting d parameters to m tokens costs d/2m nats on each new token. That is weighed
    against the slack of Bernstein's inequality.
    """
    n = len(y)
    length = np.mean(np.sum(y[: int(_HOLDOUT_SHARES[0] * n)] >= 0, axis=1))
    overfitting = dimensions / (2 * length * _HOLDOUT_SHARES * n)
    slack = _SPREAD * np.sqrt(2 * nats / ((1 - _HOLDOUT_SHARES) * n))
    return float(_HOLDOUT_SHARES[np.argmin(overfitting + slack)])


def on_the_test_set(tuned: TunedModel, texts: list[str], cache: str, progress: Progress) -> dict[str, float]:
    documents = tuned.base.documents(texts, length=tuned.length, end=False)
    of_base = tuned.base.log_probabilities(documents, cache=cache, progress=progress)
    excess = tuned.score(texts, end=False, cache=cache, progress=progress) + np.mean(
        of_base, axis=1, where=documents[1] >= 0
    )
    return {
        "documents": len(texts),
        "excess": excess.mean(),
        "standard_error": excess.std(ddof=1) / math.sqrt(len(texts)),
    }


def page(out: Path) -> list[str]:
    bounds = []
    parts = []
    for name, record in RECORDS.items():
        if not (out / name / COMPARISONS).exists():
            continue
        stated = nv.load_summary(out / name).certificate
        with shared.reading(out / name / COMPARISONS):
            compared = json.loads((out / name / COMPARISONS).read_bytes())
            test = "{excess:.3f} ± {standard_error:.3f}".format(**compared["test"])
            held_out = (
                f"{rounded_up(compared['holdout']['bound'], 3)} (on {compared['holdout']['tested_on']:,})"
            )
            published = f"{rounded_up(compared['published_method'] - stated.reference_loss, 3):+}"
        bounds.append(
            [name, f"{stated.n:,}", f"**{rounded_up(stated.bound, 3)}**", test, held_out, published]
        )
        figures = (stated.reference_loss, stated.empirical_error, stated.risk["of"]["smoothing"])
        nats = (f"{rounded_up(each, 0):,}" for each in (stated.kl, stated.selection_cost))
        settings = (f"{each:,}" for each in (record.length, record.dimensions, record.steps))
        parts.append([name, *(f"{each:.3f}" for each in figures), *nats, *settings])
    return [
        "# Language models",
        "Written by `experiments/records/language.py`; [the manual](../../docs/records.md#language-models) "
        "has the method. Each figure is the log-loss of the fine-tuned model's mixture with distilgpt2, less "
        "distilgpt2's own, in nats a token. So below 0 is a gain. Each bound holds alone with probability at "
        "least 96.5%.",
        shared.markdown(
            ["Record", "Documents", "Bound", "On the test set", "Holdout", "By the published method"],
            bounds,
        ),
        "The test set's figure is a measurement, with one standard error. The last column applies the "
        "method of Lotfi et al. (2023), which is Hoeffding's inequality with uniform smoothing, to our "
        "network, with the same nats. It then subtracts the base's measured log-loss.",
        "## What the bounds are made of",
        shared.markdown(
            [
                "Record",
                "The base's log-loss",
                "Measured excess",
                "α",
                "Density ratio",
                "Selection cost",
                "Tokens read",
                "Dimensions",
                "Steps",
            ],
            parts,
        ),
    ]


def add_folder_options(parser: argparse.ArgumentParser) -> None:
    for record in RECORDS.values():
        parser.add_argument(f"--{record.option}-dir", help=f"a folder with {' and '.join(record.files)}")


def main() -> None:
    parser = shared.argument_parser("records", __doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(RECORDS)}")
    add_folder_options(parser)
    parser.add_argument(
        "--cache", default="runs/scores", help="keeps the tokens' scores; default: %(default)s"
    )
    options = parser.parse_args()
    # All the files are read first, since a record takes hours.
    texts = {}
    for name in options.names or RECORDS:
        if name not in RECORDS:
            raise nv.InputError(f"Unknown record {name!r}. Choose from: {', '.join(RECORDS)}.")
        if not (options.out / name / COMPARISONS).exists():
            texts[name] = RECORDS[name].texts(getattr(options, f"{RECORDS[name].option}_dir"))
    for name in texts:
        with display(name) as progress:
            make(RECORDS[name], texts[name], options.out / name, options.cache, progress)
    shared.write_page(options.out / "language.md", page(options.out))


if __name__ == "__main__":
    shared.run_script(main)

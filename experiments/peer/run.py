"""Time our Monte Carlo trials beside those of PBB (Pérez-Ortiz et al., 2021). Run nothing else meanwhile.

    pip install torch tqdm
    python -m experiments.peer.run PBB_CHECKOUT

The checkout is of mperezortiz/PBB on GitHub. Both certify PBB's network for MNIST, 784-600³-10.
"""

import importlib
import sys
import time
import timeit
from pathlib import Path
from unittest import mock

import jax

import nonvacuous as nv
from experiments import shared

TRIALS = 180_000


def our_seconds() -> float:
    """The whole call of `certify`, with compilation. Its time does not depend on the posterior's values."""
    jax.config.update("jax_enable_compilation_cache", False)
    model = nv.MLP((600, 600, 600), outputs=10)
    key = jax.random.key(0)
    (images, y), _ = nv.dataset("mnist")
    data = (images.reshape(len(y), -1), y)
    prior = nv.Prior.at_init(model, key, input_shape=(784,))
    objective = nv.objective(model, prior, data)
    posterior = jax.block_until_ready(objective.posterior(*objective.init()))
    began = time.perf_counter()
    nv.certify(model, prior, posterior, data, key=key, trials=TRIALS)
    return time.perf_counter() - began


def their_seconds(checkout: Path) -> float:
    """The quickest of five trials by PBB's own code. Each scores one draw of the weights on all examples."""
    sys.path.insert(0, str(checkout))
    # PBB imports torchvision, but its trials do not use it.
    sys.modules["torchvision"] = sys.modules["torchvision.utils"] = mock.Mock()
    torch = importlib.import_module("torch")
    network = importlib.import_module("pbb.models").ProbNNet4l(-3.5, device="cpu").eval()
    objective = importlib.import_module("pbb.bounds").PBBobj(mc_samples=1, device="cpu")
    x, y = map(torch.tensor, nv.dataset("mnist")[0])
    with torch.no_grad():
        return min(timeit.repeat(lambda: objective.mcsampling(network, x, y.long(), batches=False), number=1))


def main() -> None:
    parser = shared.argument_parser("peer", __doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of PBB")
    options = parser.parse_args()
    if not (options.checkout / "pbb/bounds.py").is_file():
        raise nv.InputError(f"{options.checkout} is not a checkout of PBB: it has no pbb/bounds.py.")

    one_trial = shared.in_a_new_process(their_seconds, options.checkout)
    theirs = TRIALS * one_trial
    ours = shared.in_a_new_process(our_seconds)
    paragraphs = [
        "# Monte Carlo trials beside PBB",
        f"Written by `experiments/peer/run.py` on {shared.machine()}, with JAX {jax.__version__}.",
        f"We make {TRIALS:,} trials of 784-600³-10 in {ours:.1f} s, compilation included.",
        f"PBB makes one trial of 784-600³-10 in {one_trial:.2f} s. Scaled to {TRIALS:,}, that is "
        f"{theirs / 3600:.0f} hours, or {theirs / ours:,.0f} times ours.",
    ]
    shared.write_page(options.out / "table.md", paragraphs)


if __name__ == "__main__":
    shared.run_script(main)

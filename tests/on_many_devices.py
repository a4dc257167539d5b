"""Run by test_devices.py in two processes, each with two virtual devices. It prints what it saw."""

import dataclasses
import json
import sys

import jax

process = int(sys.argv[1])
address = f"127.0.0.1:{sys.argv[2]}"
folder = sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
)

import numpy as np  # noqa: E402

import nonvacuous as nv  # noqa: E402
from tests.support import SETTINGS, SMALL, blobs, diagonal  # noqa: E402

key = jax.random.key(0)
data = blobs(403)
updates = []
prior = nv.Prior.at_init(SMALL, key, input_shape=(6,))


def interrupt(update):
    if update.done:
        raise KeyboardInterrupt


try:
    nv.fit(SMALL, prior, data, key=key, **SETTINGS, checkpoint=folder, progress=interrupt)
except KeyboardInterrupt:
    posterior, history = nv.fit(
        SMALL, prior, data, key=key, **SETTINGS, checkpoint=folder, progress=updates.append
    )
certificate = nv.certify(SMALL, prior, posterior, data, key=key)


def linear(params, x):
    return x @ params[0]


# Eight coin tosses, two on each device. Shards that shared noise would err in fours.
coin = nv.Prior.declared([np.zeros((1, 1))])
tosses = coin, diagonal(coin, [[[0]]], [[[0]]]), (np.ones((8, 1)), np.ones(8))
counts = [nv.certify(linear, *tosses, key=jax.random.key(seed), trials=8).errors for seed in range(20)]

try:
    nv.certify(linear, *tosses[:2], (np.full((8, 1), process + 1.0), np.ones(8)), key=key, trials=8)
    refusal = None
except nv.InputError as error:
    refusal = str(error)

seen = {"history": history, "resumed_at": updates[0].done, "counts": counts, "refusal": refusal}
print(json.dumps(seen | {"certificate": dataclasses.asdict(certificate)}))

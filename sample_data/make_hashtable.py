"""Write keys.npy (2,000 keys, 1,500 distinct) and keys_lookup.npy (300 of them, and 200 others) beside this file."""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
pool = rng.integers(0, 1 << 64, 1700, np.uint64)
pool[:2] = 0, (1 << 64) - 1
np.save(
    Path(__file__).with_name("keys.npy"),
    rng.permutation(np.append(pool[:1500], rng.choice(pool[:1500], 500))),
)
np.save(Path(__file__).with_name("keys_lookup.npy"), pool[1200:])

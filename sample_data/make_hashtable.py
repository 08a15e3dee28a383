"""Write the samples for `regcli hash`.

keys.npy has 2,000 keys, 1,500 of them distinct. keys_lookup.npy has 300 of those, and 200 others.
"""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
pool = rng.integers(0, 1 << 64, 1700, np.uint64)
pool[:2] = 0, (1 << 64) - 1
keys = np.append(pool[:1500], rng.choice(pool[:1500], 500))
np.save(Path(__file__).with_name("keys.npy"), rng.permutation(keys))
np.save(Path(__file__).with_name("keys_lookup.npy"), pool[1200:])

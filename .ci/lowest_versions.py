"""Print each dependency in pyproject.toml, pinned to the lowest version that it allows."""

import tomllib
from pathlib import Path

pyproject = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
for requirement in pyproject["project"]["dependencies"]:
    # PyPI's torch brings 3 GB of CUDA libraries, and the core tests do not need it.
    if not requirement.startswith("torch"):
        print(requirement.replace(">=", "==", 1))

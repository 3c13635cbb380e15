"""Step times of LLM servers by name, fitted to public measurements by `train/presets.py`.

presets.json has each one's source and error beside its coefficients.
"""

import json
from importlib.resources import files

_STORED = json.loads(files("jaxsched.dispatch.model").joinpath("presets.json").read_text("utf-8"))

PRESETS: dict[str, dict[str, float]] = {name: preset["step"] for name, preset in _STORED.items()}

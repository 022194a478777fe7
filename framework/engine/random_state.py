"""The state of this process's global generators, as tensors and plain values."""

import logging
import random
from typing import Any

import numpy as np
import torch

log = logging.getLogger("crosstrain")


def random_state(device: torch.device) -> dict[str, Any]:
    version, words, spare = random.getstate()
    of_numpy: Any = np.random.get_state(legacy=False)
    inner = {name: np.asarray(part).tolist() for name, part in of_numpy["state"].items()}
    # As lists, these 1,250 words would be most of what a small model's save costs.
    if of_numpy["bit_generator"] == "MT19937":
        inner["key"] = torch.tensor(inner["key"])
    state: dict[str, Any] = {
        "python": (version, torch.tensor(words), spare),
        "numpy": {**of_numpy, "state": inner},
    }
    state["cpu"] = torch.get_rng_state()
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    inner = {
        name: one.tolist() if torch.is_tensor(one) else one for name, one in state["numpy"]["state"].items()
    }
    np.random.set_state({**state["numpy"], "state": inner})
    try:
        torch.set_rng_state(state["cpu"].clone())
        if device.type != "cpu" and device.type in state:
            torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)
    except RuntimeError:
        log.warning("This build of torch can't read the saved random state, so dropout draws anew.")

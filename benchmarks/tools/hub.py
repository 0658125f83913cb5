"""Pretrained weights and tokenizers from Hugging Face, by the model's name."""

from collections.abc import Mapping
from typing import Any

import chainer
import numpy as np

# Chainer's names for a link's arrays, and PyTorch's.
NAMES = {
    "W": "weight",
    "gamma": "weight",
    "b": "bias",
    "beta": "bias",
    "avg_mean": "running_mean",
    "avg_var": "running_var",
}


def weights(name: str) -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(name, "model.safetensors"))


def tokenizer(name: str) -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    found: Any = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    return found.compile() if hasattr(found, "compile") else found  # from version 1


def fill(links: Mapping[str, chainer.Link], stored: Mapping[str, np.ndarray]) -> None:
    """``links`` has each link under its name in the published file."""
    for prefix, link in links.items():
        for ours, theirs in NAMES.items():
            if getattr(link, ours, None) is not None:
                chainer.as_array(getattr(link, ours))[...] = stored[f"{prefix}.{theirs}"]

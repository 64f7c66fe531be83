"""Holds a new build of our kernels against the engine's. It runs in a child process, since a bad build may crash."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from llamaserve.core.errors import EngineBroken
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.loading.model import load
from llamaserve.llama.quantize import quantize
from llamaserve.scheduler.backend import Span

# The largest KL divergences that pass. A wrong kernel gives about 1.
MOST_IN_F16 = 1e-5  # rounding alone gives under 1e-6
MOST_QUANTIZED = 1e-2  # both round activations to 8 bits, each in its own way, which gives under 1e-3
_QUANTS = "Q4_0", "Q5_0", "Q8_0", "Q4_K_M", "Q5_K_M"  # the last two have Q6_K tensors too
# The tokens of each step, for each of two slots: prefills, decodes, drafts, and both slots together.
_STEPS = ((300, 0), (1, 0), (2, 0), (5, 0), (0, 70), (1, 1), (4, 4), (1, 19))


def compare_with_engine(library: Path, model: Path) -> None:
    """Runs an F16 model, and quantized copies that it writes beside it. Raises if the two sets of kernels disagree."""
    options = LoadOptions(files=ModelFiles.of(model), context=512)
    _compare(library, options, "attention", MOST_IN_F16)
    _compare(library, replace(options, kv_cache="q8_0"), "attention on a q8_0 cache", MOST_QUANTIZED)
    for quant in _QUANTS:
        copy = model.with_name(f"{quant}.gguf")
        quantize(model, copy, quant, lambda _: None)
        _compare(library, replace(options, files=ModelFiles.of(copy)), f"products in {quant}", MOST_QUANTIZED)


def _compare(library: Path, options: LoadOptions, what: str, most: float) -> None:
    theirs, ours = _log_probabilities(options), _log_probabilities(replace(options, kernels=library))
    divergence = float(np.max(np.sum(np.exp(theirs) * (theirs - ours), axis=1)))
    if not divergence < most:  # written so that NaN fails
        raise EngineBroken(f"They disagree with the engine's {what}, by a KL divergence of {divergence:.1e}.")


def _log_probabilities(options: LoadOptions) -> np.ndarray:
    """Runs the steps on random tokens, and returns one row for the last token of each slot in each step."""
    random = np.random.default_rng(0)
    lengths = [0, 0]
    rows = []
    with closing(load(options)) as loaded:
        backend = LlamaBackend(loaded)
        for counts in _STEPS:
            spans = []
            for slot, count in enumerate(counts):
                if count:
                    spans.append(Span(slot, lengths[slot], random.integers(3, 200, count).tolist(), 1))
                    lengths[slot] += count
            backend.decode(spans)
            rows += [backend.logits(row).astype(np.float64) for row in range(len(spans))]
        if loaded.kernels and not loaded.kernels.nodes_run:
            raise EngineBroken("The engine gave them nothing to compute.")
    logits = np.array(rows)
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

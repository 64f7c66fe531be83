"""Settings for property tests. FUZZ=100 runs a hundred times as many examples, and new ones each time."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def seeded(examples):
    times = int(os.environ.get("FUZZ", 0))
    chosen = {"derandomize": not times, "max_examples": examples * (times or 1), "database": None}
    return settings(deadline=None, suppress_health_check=list(HealthCheck), **chosen)


@st.composite
def damaged(draw, text, fragments):
    """The text with a few short stretches dropped, repeated or replaced by one of the fragments."""
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.integers(0, 12))
        text = text[:start] + draw(st.sampled_from(["", text[start:end] * 2]) | st.sampled_from(fragments)) + text[end:]
    return text

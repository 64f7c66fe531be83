from dataclasses import replace
from pathlib import Path

import pytest

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import Footprint, LoadOptions, Plan, ProjectorPlan
from llamaserve.page.library import memory_bars
from llamaserve.service.previews import fit_of

FILES = ModelFiles.of(Path(__file__))


def plan(gpu_layers, **fields):
    options = LoadOptions(files=FILES, context=4096, gpu_layers=gpu_layers, split=(gpu_layers,))
    devices = {"CUDA0": Footprint(weights=300, kv=20)}
    return Plan(options, Footprint(weights=100), devices, {"CUDA0": 500}, layers=4, **fields)


@pytest.mark.parametrize(
    ("planned", "level", "text"),
    [
        (plan(0), "good", "Fits in RAM, with a context of 4,096"),
        (plan(4), "good", "Fits on the GPU"),
        (plan(3, reduced=True), "tight", "Fits partly on the GPU"),
        (plan(0, reduced=True, paged=2**30), "bad", "Needs 1.0 GiB more RAM"),
    ],
)
def test_the_fit_says_where_the_model_goes(planned, level, text):
    fit = fit_of(planned)
    assert fit.level == level and fit.text.startswith(text)


def test_each_memory_has_its_layers_and_only_one_the_projector():
    projector = ProjectorPlan(FILES, device="CUDA0")
    gpu, ram = memory_bars(replace(plan(3), projector=projector), ram=900)
    assert (gpu["holds"], gpu["room"], sum(gpu["parts"].values())) == ("3 of 4 layers", 500, 320 + projector.bytes)
    assert (ram["holds"], ram["room"], sum(ram["parts"].values())) == ("1 of 4 layers", 900, 100)

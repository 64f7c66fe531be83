"""Plans for the published shapes of large models. The sizes are the engine's; the cards are imagined."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaserve.core.errors import BadModelFile, DoesNotFit
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import Device, DraftCosts
from llamaserve.core.model.plan import BATCH
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.units import format_size
from llamaserve.llama.loading.dry_load import profile
from llamaserve.registry.planning.extras import add_drafter, add_projector
from llamaserve.registry.planning.fitter import Fitter
from llamaserve.registry.planning.hardware import MemoryLimits, limits_for_devices
from tests.support.projectors import write_projector
from tests.support.shapes import PUBLISHED

MIB, GIB = 2**20, 2**30
SMALL, MEDIUM, LARGE, MIXTURE = PUBLISHED


@pytest.fixture(scope="module")
def fitter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    profiles = {
        name: profile(ModelFiles.of(shape.write(folder / f"{name}.gguf")), parallel=4)
        for name, shape in PUBLISHED.items()
    }
    return lambda name, limits, **keys: Fitter(
        ModelSpec(name=name, **keys), ModelFiles.of(Path(name)), profiles[name], limits
    )


@pytest.fixture(scope="module")
def plan(fitter):
    return lambda name, limits, **keys: fitter(name, limits, **keys).plan()


def card(size, ram=None):
    return limits_for_devices([Device("GPU", "", size, size)], None, ram)


def merit(plan):
    """Higher is better: what is given up last comes first."""
    options = plan.options
    if not options.gpu_layers:
        return (0,)
    batch_suits = options.batch > BATCH or not options.cpu_experts
    return options.gpu_layers, batch_suits, -options.cpu_experts, options.kv_cache == "f16", options.context


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("size", [4, 6, 8])
def test_the_table_in_the_docs_is_what_is_planned(plan, name, size):
    made = plan(name, card(size * GIB))
    options = made.options
    cells = [name, f"{size} GiB", f"{options.gpu_layers} of {made.layers}", options.cpu_experts or "-", options.context]
    cells += [options.kv_cache, format_size(made.device_bytes), format_size(made.host_bytes)]
    assert made.device_bytes <= size * GIB * 7 / 8
    assert f"| {' | '.join(map(str, cells))} |" in (Path(__file__).parents[3] / "docs/memory.md").read_text("utf-8")


@pytest.mark.parametrize("name", PUBLISHED)
def test_more_memory_never_gives_a_worse_plan(plan, name):
    sizes = range(0, 24 * GIB, 97 * MIB)
    plans = [plan(name, card(size)) for size in sizes]
    assert all(made.device_bytes <= size for made, size in zip(plans, sizes, strict=True))
    assert list(map(merit, plans)) == sorted(map(merit, plans))


def test_things_are_given_up_in_order(plan):
    seen = []
    for size in range(24 * GIB, 0, -20 * MIB):
        options = plan(MIXTURE, card(size)).options
        given_up = {
            "some context": options.context < 32768,
            "f16": options.kv_cache == "q8_0",
            "experts": options.cpu_experts > 0,
            "context below 16384": options.context < 16384,
            "layers": options.gpu_layers < 49,
        }
        seen += [what for what, gone in given_up.items() if gone and what not in seen]
        assert options.context >= 8192
    assert seen == list(given_up)


def test_what_is_left_over_goes_back_to_the_context(plan):
    made = plan(SMALL, MemoryLimits(None, {"GPU": 1600 * MIB}))
    assert 16384 < made.options.context < 32768
    assert 1600 * MIB - made.device_bytes < 10 * MIB
    assert made.reduced
    assert f"a context of {made.options.context} tokens, not 32768" in made.notices[0].message


def test_only_ram_takes_the_context_below_8192_and_it_keeps_f16(plan):
    made = plan(MEDIUM, MemoryLimits(ram=5200 * MIB))
    assert 512 < made.options.context < 8192
    assert (made.options.kv_cache, made.reduced) == ("f16", True)
    assert made.host_bytes <= 5200 * MIB


def test_a_device_that_shares_the_ram_counts_against_it(plan):
    made = plan(MEDIUM, MemoryLimits(5400 * MIB, {"GPU": 16 * GIB}, in_ram=frozenset({"GPU"})))
    assert made.host_bytes + made.device_bytes <= 5400 * MIB


def test_written_values_are_kept_and_the_rest_gives_way(plan):
    options = plan(MEDIUM, card(6 * GIB), context=30001, kv_cache="f16").options
    assert (options.context, options.kv_cache) == (30001, "f16")
    assert 0 < options.gpu_layers < 33


@pytest.mark.parametrize(
    ("limits", "written", "keys"),
    [
        (
            card(6 * GIB),
            {"gpu_layers": "all", "context": 8192, "kv_cache": "f16"},
            {"context", "gpu_layers", "kv_cache"},
        ),
        (card(4 * GIB), {"gpu_layers": 30}, {"gpu_layers"}),
        (MemoryLimits(ram=6 * GIB), {"context": 65536}, {"context"}),
    ],
)
def test_a_written_value_that_cannot_fit_gets_the_shortfall_and_values_that_do(plan, limits, written, keys):
    with pytest.raises(DoesNotFit, match=r"needs [\d.]+ [MG]iB more") as refusal:
        plan(MEDIUM, limits, **written)
    fixes = dict(re.findall(r"`(\w+): (\w+)`", refusal.value.message))
    assert fixes.keys() == keys
    for key, value in fixes.items():
        assert str(getattr(plan(MEDIUM, limits, **written | {key: value}).options, key)) == value
        if value.isdigit():
            with pytest.raises(DoesNotFit):
                plan(MEDIUM, limits, **written | {key: int(value) + (256 if key == "context" else 1)})


def test_a_model_larger_than_the_ram_is_refused(plan):
    with pytest.raises(DoesNotFit, match=r"RAM.* needs 2\d\.\d GiB more .* smaller model"):
        plan(LARGE, MemoryLimits(ram=16 * GIB))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(name=st.sampled_from(list(PUBLISHED)), sizes=st.lists(st.integers(0, 12 * 1024), min_size=1, max_size=4))
def test_no_device_of_several_is_overfilled(plan, name, sizes):
    budgets = {f"GPU{index}": size * MIB for index, size in enumerate(sizes)}
    made = plan(name, MemoryLimits(None, budgets))
    assert sum(made.options.split) == made.options.gpu_layers
    assert all(footprint.total <= budgets[device] for device, footprint in made.devices.items())
    assert merit(made) >= merit(plan(name, MemoryLimits(None, {"GPU": max(budgets.values())})))


@pytest.mark.parametrize(("size", "device"), [(80 * GIB, "GPU"), (6 * GIB, None)])
def test_a_projector_takes_only_the_room_that_text_leaves(tmp_path, size, device):
    path = PUBLISHED[LARGE].write(tmp_path / "model.gguf")
    text, both = ModelFiles.of(path), ModelFiles.of(path, write_projector(tmp_path / "mmproj.gguf"))
    fitters = (Fitter(ModelSpec(name="m"), files, profile(text, 4), card(size)) for files in (text, both))
    plain, seeing = (add_projector(fitter.plan(), fitter) for fitter in fitters)
    assert (seeing.devices, seeing.host, seeing.projector.device) == (plain.devices, plain.host, device)
    assert seeing.options.cache_key() == plain.options.cache_key()


def test_a_projector_takes_context_beyond_the_ample_length(tmp_path, fitter):
    small = fitter(SMALL, MemoryLimits(None, {"GPU": 2000 * MIB}))
    seeing = replace(small, files=ModelFiles.of(Path(SMALL), write_projector(tmp_path / "mmproj.gguf")))
    plain = seeing.plan()
    made = add_projector(plain, seeing)
    assert 16384 <= made.options.context < plain.options.context == 32768
    assert made.projector.device == "GPU"
    assert made.device_bytes + made.projector.bytes <= made.budgets["GPU"] == 2000 * MIB


@pytest.fixture
def drafted(fitter):
    def drafted(size, costs, **keys):
        large = fitter(LARGE, card(size), **keys)
        plain = large.plan()
        return plain, add_drafter(plain, large, ModelFiles.of(Path("head.gguf")), costs)

    return drafted


def test_a_head_that_nobody_asked_for_takes_spare_memory_and_never_a_layer(drafted):
    plain, roomy = drafted(80 * GIB, DraftCosts(True, GIB))
    assert (roomy.draft.device, roomy.device_bytes) == ("GPU", plain.device_bytes + GIB)
    plain, tight = drafted(6 * GIB, DraftCosts(True, GIB))
    assert tight == plain


def test_a_drafter_that_was_asked_for_may_cost_layers(drafted):
    plain, made = drafted(6 * GIB, DraftCosts(False, GIB), draft=Path("small.gguf"))
    assert made.draft and made.options.gpu_layers < plain.options.gpu_layers
    assert made.device_bytes <= made.budgets["GPU"]


def test_a_drafter_that_does_not_suit_is_an_error_only_if_it_was_named(drafted):
    unsuited = DraftCosts(problem="Its vocabulary differs.")
    assert drafted(80 * GIB, unsuited)[1].draft is None
    with pytest.raises(BadModelFile, match="vocabulary"):
        drafted(80 * GIB, unsuited, draft=Path("small.gguf"))

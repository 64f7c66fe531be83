"""Prints the table of `list`: the models on disk by their plans, and the others by their previews."""

from llamaserve.cli.terminal import print_note, print_table, print_warning
from llamaserve.core.errors import DoesNotFit, ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.units import format_size
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.preview.previewer import Machine, download_bytes
from llamaserve.registry.preview.search import look_up
from llamaserve.service.previews import expected_fit, fit_of


def print_models(source: CatalogSource, store: ModelStore) -> None:
    catalog, unfinished = source.current(), store.unfinished()
    specs = {**catalog.models, **{spec.name: spec for spec in map(source.for_repo, unfinished)}}
    on_disk = {name: store.files_if_weights_exist(spec) for name, spec in specs.items()}
    remote = look_up([spec.hf for name, spec in specs.items() if spec.hf and not on_disk[name]])
    planner, machine = Planner(store.cache_dir), _measure_machine() if remote else None

    def size_and_fit(spec: ModelSpec) -> tuple[str, str]:
        if files := on_disk[spec.name]:
            return format_size(files.size) + (" with projector" if files.projector else ""), _fit(planner, spec, files)
        if not spec.hf:
            return "missing", "-"
        model, have = remote[spec.hf], unfinished.get(spec.hf)
        if isinstance(model, ModelUnavailable):
            return f"{format_size(have)}, unfinished" if have else "not downloaded", "-"
        whole = format_size(download_bytes(spec, model))
        size = f"{format_size(have)} of {whole}, unfinished" if have else f"{whole} to download"
        return size, expected_fit(machine.preview(spec, model)).brief if machine else "-"

    rows = []
    for name, spec in specs.items():
        label = f"{name} (default)" if name == catalog.default else name
        rows.append([label, *size_and_fit(spec), str(spec.hf or spec.path), spec.description or ""])
    print_table(["NAME", "SIZE", "FITS", "SOURCE", "FOR"], rows, whole="NAME")
    for problem in dict.fromkeys(each.message for each in remote.values() if isinstance(each, ModelUnavailable)):
        print_note(problem)
    if remote:
        print_note("Before a download, the fit is an estimate. `llamaserve search` gives our picks for this machine.")


def _measure_machine() -> Machine | None:
    """Returns None if the engine can't list its devices, which must not keep the models from being listed."""
    try:
        return Machine.measure()
    except ModelUnavailable as error:
        print_warning(error.message)
        return None


def _fit(planner: Planner, spec: ModelSpec, files: ModelFiles) -> str:
    try:
        return fit_of(planner.plan(spec, files)).brief
    except DoesNotFit:
        return "no"
    except ModelUnavailable:
        return "unknown, see `show`"

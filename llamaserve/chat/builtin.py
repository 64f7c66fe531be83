"""Templates for files that have none, or a wrong one."""

from importlib.resources import files

from llamaserve.core.spec import TEMPLATE_NAMES

NAMES = TEMPLATE_NAMES


def source(name: str) -> str:
    return files("llamaserve.chat").joinpath("templates", f"{name}.jinja").read_text("utf-8")

"""The soak's models: their files, and the catalog that lists them."""

from pathlib import Path

from llamaserve.registry.convert.lora import convert_adapter
from tests.support.adapters import write_peft_adapter
from tests.support.checkpoints import bert_repo
from tests.support.projectors import write_seeing_model
from tests.support.scripts import agent, chatml

SCRIPTED = "red", "green", "blue"
WORDS = 120
CONTEXTS = 512, 768, 4096  # the small ones make replies pause for each other
BASES = {"dense": "llama", "hybrid": "qwen35"}  # random weights, so that any state of another request shows
RANDOM = tuple(f"{base}{preset}" for base in BASES for preset in ("", "-terse", "-tuned"))
CALL = '<tool_call>\n{"name": "note", ', '"arguments": {"key": "', "scripted", '"}}\n</tool_call>'


def script(model: str, edition: int) -> list[str]:
    """The first word tells which edition of the file is speaking."""
    return [f" edition{edition}", *(f" {model}{number}" for number in range(1, WORDS))]


class Models:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.contexts = dict.fromkeys(SCRIPTED, CONTEXTS[0])
        self.editions = dict.fromkeys(SCRIPTED, 0)
        (folder / "bert").mkdir(parents=True, exist_ok=True)
        for name in SCRIPTED:
            chatml(*script(name, 0)).write(folder / f"{name}.gguf")
        agent(*CALL).write(folder / "caller.gguf")
        self._others = {"caller": {"path": "caller.gguf"}, "embedder": {"path": bert_repo().convert(folder / "bert")}}
        for name, architecture in BASES.items():
            path, adapter = write_seeing_model(folder / name, architecture), folder / f"{name}-adapter.gguf"
            convert_adapter(write_peft_adapter(folder / f"{name}-peft", path), path, adapter)
            base = {"path": path, "context": CONTEXTS[1]}
            self._others |= {name: base, f"{name}-terse": base | {"system": "Be terse."}}
            self._others[f"{name}-tuned"] = base | {"adapters": adapter}

    @property
    def entries(self) -> dict[str, dict]:
        return {name: {"path": f"{name}.gguf", "context": size} for name, size in self.contexts.items()} | self._others

    def next_edition(self, model: str) -> bytes:
        self.editions[model] += 1
        chatml(*script(model, self.editions[model])).write(draft := self.folder / "edition.draft")
        return draft.read_bytes()

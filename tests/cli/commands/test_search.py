"""`search`, and what `list` and `show` say before a download."""

import json
import re

import pytest
from typer.testing import CliRunner

from llamaserve.cli.main import app
from llamaserve.core.errors import DownloadStopped, LlamaserveError
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.store import ModelStore
from tests.support.hub import LargeFile, gguf_start, stand_in_hub
from tests.support.scripts import chatml

pytestmark = pytest.mark.slow

MIB = 2**20
ESCAPE = "\x1b[2J[red]"
NUMBERS = {"block_count": 4, "context_length": 4096, "embedding_length": 512, "attention.head_count": 8}
CATALOG = 'models:\n  mine: {hf: o/m, description: "Answers \\e[2J"}\n'


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        hub.repos["o/m"] = {"m-Q4_K_M.gguf": LargeFile(gguf_start(ESCAPE, NUMBERS), 100 * MIB)}
        yield hub


@pytest.fixture
def run(tmp_path, hub):
    def run(*arguments, catalog=CATALOG):
        (tmp_path / "own.yaml").write_text(catalog, encoding="utf-8")
        result = CliRunner().invoke(app, [*arguments, "--catalog", str(tmp_path / "own.yaml")], catch_exceptions=False)
        assert "\x1b" not in result.output
        return result

    return run


def test_the_picks_are_a_table_of_estimates_and_need_no_hub(run, hub):
    hub.is_down = True
    result = run("search", "--vram", "24GiB")
    assert re.match(r"FOR +MODEL +DOWNLOAD +CONTEXT +FITS +EST\. TOKENS/S", result.stdout)
    assert re.search(r"search +qwen3-embedding-0\.6b +610 MiB +8192 +on the GPU +\d+", result.stdout)
    assert "are estimates, for 24.0 GiB on GPU and" in result.stderr and "warning" not in result.stderr

    offline = run("search", "qwen", "--vram", "24GiB")
    assert "503" in offline.stderr and "our picks instead" in offline.stderr
    assert "qwen3-embedding-0.6b" in offline.stdout


def test_matches_are_printed_for_people_and_as_json(run, hub):
    hub.repos["o/m-gated"], hub.gated = hub.repos["o/m"], {"o/m-gated"}
    result = run("search", "o", "m", "--vram", "0")
    name, facts, fit, *gated = result.stdout.splitlines()
    assert name == "o/m:Q4_K_M" and facts.startswith("  100 MiB to download, 175M chat model")
    assert re.fullmatch(r"  Should fit in RAM, with a context of 4,096 tokens; about [\d.]+ tokens/s \(estimate\)", fit)
    assert gated[0] == "o/m-gated:Q4_K_M" and "is gated. Accept its terms" in gated[3]
    first, gated = json.loads(run("search", "o/m", "--json").stdout)["matches"]
    assert (first["hf"], first["download_bytes"], first["estimate"]["context"]) == ("o/m:Q4_K_M", 100 * MIB, 4096)
    assert (first["gated"], gated["gated"]) == (False, True)
    assert "No GGUF repo on the Hub matches 'nothing'" in run("search", "nothing").stderr


def test_show_downloads_nothing(run, hub):
    shipped = json.loads(run("show", "qwen3.5-4b", "--vram", "6GiB", "--json").stdout)
    assert not shipped["downloaded"] and shipped["description"] and shipped["download_bytes"] > 3 * 2**30
    assert 0 < shipped["estimate"]["device_bytes"] < 6 * 2**30

    result = run("show", "mine", "-c", "2k")
    assert result.stdout.startswith(r"mine: \x1b[2J[red] chat model")
    assert "Not downloaded: 100 MiB from o/m" in result.stdout and "context of 2,048 tokens" in result.stdout
    assert "llamaserve pull mine" in result.stderr
    with pytest.raises(LlamaserveError, match="Run `llamaserve pull mine` first"):
        run("show", "mine", "--prompt")
    hub.is_down = True
    with pytest.raises(LlamaserveError, match=r"not downloaded, and can't be described.*503"):
        run("show", "mine")
    assert hub.downloads == []


def test_show_leaves_out_a_draft_model_that_is_not_downloaded(run, hub, tmp_path):
    chatml("Hi").write(tmp_path / "m.gguf")
    result = run("show", "own", catalog="models: {own: {path: m.gguf, draft: o/m}}")
    assert "END MARKER" in result.stdout and "until `llamaserve pull own` has fetched o/m" in result.stderr
    assert hub.downloads == []


def test_list_gives_sizes_fits_purposes_and_unfinished_downloads(run, hub, tmp_path):
    def stop_at_half(_stage, fraction):
        if fraction >= 0.5:
            raise DownloadStopped("")

    hub.repos["o/cut"] = {"m-Q4_0.gguf": gguf_start("llama", NUMBERS).ljust(20 * MIB, b"\0")}
    with hub.stalling(10 * MIB), pytest.raises(DownloadStopped):
        ModelStore(tmp_path / "cache").fetch(ModelSpec(name="cut", hf="o/cut"), stop_at_half)
    older = CATALOG + "  small: {hf: 'HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0'}\n  typo: {hf: o/absent}"
    result = run("list", catalog=older)
    assert [re.split(r"\s{2,}", line.strip()) for line in result.stdout.splitlines()[1:]] == [
        ["mine (default)", "100 MiB to download", "yes", "o/m", r"Answers \x1b[2J"],
        [
            "small",
            "692 MiB to download",
            "yes",
            "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0",
            "A quick first try, which runs anywhere",
        ],
        ["typo", "not downloaded", "-", "o/absent"],
        ["o/cut", "10 MiB of 20 MiB, unfinished", "yes", "o/cut"],
    ]
    assert "no repo o/absent" in result.stderr
    assert "freed 10 MiB" in run("rm", "o/cut").stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama3.2:3b", "llama 3.2 3b"),
        ("https://ollama.com/library/qwen2.5-coder:7b-instruct-q4_K_M", "qwen 2.5 coder 7b instruct"),
        ("ollama.com/gemma3", "gemma 3"),
        ("registry.ollama.ai/team/phi4:latest", "phi 4"),
        ("mistral", "mistral"),
        ("$(x);y", "x y"),
    ],
)
def test_a_name_that_is_not_ours_leads_to_a_search(run, name, words):
    with pytest.raises(LlamaserveError, match=f"`llamaserve search {words}`"):
        run("pull", name)


def test_a_repo_that_cannot_be_converted_leads_to_a_search(run, hub):
    hub.repos["Qwen/Qwen3-8B"] = {"config.json": b'{"architectures": ["Qwen3ForCausalLM"]}', "model.safetensors": b"x"}
    for command in ("pull", "show"):
        with pytest.raises(LlamaserveError, match=r"can't be converted.*`llamaserve search qwen 3 8b`"):
            run(command, "Qwen/Qwen3-8B")

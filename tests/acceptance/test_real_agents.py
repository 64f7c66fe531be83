"""The real coding agents that are on the PATH, through `launch`. `make test-agents` runs this, on Linux.

Each has an empty environment, a home of its own, and a network with nothing but loopback.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.support.coding import RUN, TASK, assert_done, make_project, scripted_model
from tests.support.server import write_catalog

pytestmark = pytest.mark.real_agents

ARGUMENTS = {
    "claude": ["-p", TASK, "--allowedTools", "Read,Edit,Bash"],
    "codex": ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK],
    "opencode": ["run", TASK],
    "aider": ["--no-git", "--yes-always", "--auto-test", "--test-cmd", RUN, "--message", TASK, "greet.py"],
}
ONLY_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def merges():
    tokenizer = json.loads(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).read_bytes())
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]


def launch(agent, folder, catalog, timeout=300):
    """Returns what the command printed, and the server's log."""
    if not shutil.which(agent):
        pytest.skip(f"{agent} is not installed")
    (folder / "home").mkdir(exist_ok=True)
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = [sys.executable, "-m", "llamaserve", "launch", agent, "--catalog", catalog, "--", *ARGUMENTS[agent]]
    result = subprocess.run(
        [*ONLY_LOOPBACK, *command],
        cwd=folder / "project",
        env=kept | {"HOME": str(folder / "home"), "LLAMASERVE_CACHE_DIR": str(folder / "cache")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    printed, log = result.stdout + result.stderr, (folder / "cache/launch.log").read_text()
    print(printed, log)
    assert result.returncode == 0
    return printed, log


@pytest.mark.parametrize(
    ("agent", "trained"),
    [("claude", 131072), ("claude", 32768), ("claude", 8192), ("codex", 32768), ("opencode", 32768), ("aider", 32768)],
)
def test_it_reads_edits_and_runs_with_no_side_request(agent, trained, merges, tmp_path):
    project = make_project(tmp_path / "project")
    catalog = write_catalog(tmp_path / "models", {"m": scripted_model(agent, project, context=trained, merges=merges)})
    printed, log = launch(agent, tmp_path, catalog)
    assert_done(project)
    assert ("--bare" in printed) == (agent == "claude" and trained < 49152)
    counts = [tuple(map(int, found)) for found in re.findall(r"(\d+) prompt tokens \((\d+) cached\) in", log)]
    assert len(counts) == (1 if agent == "aider" else 4)  # compacting would take one more
    assert all(cached > 0.8 * prompt for prompt, cached in counts[1:])
    assert "WARNING" not in log


def test_claude_s_own_settings_can_t_send_it_to_another_provider(merges, tmp_path):
    project = make_project(tmp_path / "project")
    own = tmp_path / "home/.claude/settings.json"
    own.parent.mkdir(parents=True)
    own.write_text(text := json.dumps({"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}, "model": "other"}))
    model = scripted_model("claude", project, context=131072, merges=merges)
    launch("claude", tmp_path, write_catalog(tmp_path / "models", {"m": model}), timeout=90)
    assert_done(project)
    assert own.read_text() == text

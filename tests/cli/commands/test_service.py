"""The real commands and server. On Windows the registry is real; elsewhere a stand-in runs the unit or the agent."""

import json
import os
import plistlib
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from llamaserve.cli.service.control import read_log
from llamaserve.cli.service.managers import Launchd, Systemd
from llamaserve.cli.service.state import ServiceFiles
from tests.support.engines import write_program
from tests.support.scripts import chatml
from tests.support.server import llamaserve, write_catalog

# It starts the program with only the variables that a login gives, and in the home folder.
MANAGER = """
import os, pathlib, plistlib, shlex, signal, subprocess
home = pathlib.Path.home()
if " start " in asked or " bootstrap " in asked:
    if " start " in asked:
        line = (home / ".config/systemd/user/llamaserve.service").read_text().split("ExecStart=")[1].splitlines()[0]
        command = shlex.split(line.replace("%%", "%").replace("$$", "$"))
    else:
        command = plistlib.loads(pathlib.Path(sys.argv[-1]).read_bytes())["ProgramArguments"]
    kept = {name: value for name, value in os.environ.items() if name in ("HOME", "PATH", "PYTHONPATH")}
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    (home / "pid").write_text(str(subprocess.Popen(command, env=kept, cwd=home, **quiet).pid))
elif (" stop " in asked or " bootout " in asked) and (home / "pid").exists():
    pid = int((home / "pid").read_text())
    (home / "pid").unlink()
    try:
        os.kill(pid, signal.SIGTERM)
    except ProcessLookupError:
        pass
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "100% $HOME of mine"
    home.mkdir()
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(home))
    for name in ("systemctl", "launchctl"):
        write_program(tmp_path / "programs", name, MANAGER)
    monkeypatch.setenv("PATH", f"{tmp_path / 'programs'}{os.pathsep}{os.environ['PATH']}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        monkeypatch.setenv("LLAMASERVE_PORT", str(probe.getsockname()[1]))
    return home


@pytest.fixture
def service(home):
    def service(*arguments, status=0):
        result = llamaserve("service", *arguments)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    if "not installed" not in llamaserve("service", "status").stdout:
        pytest.skip("this user's own service is installed")
    yield service
    llamaserve("service", "uninstall")


@pytest.mark.slow
def test_the_service_serves_the_user_s_own_catalog_with_the_variables_of_its_installation(service, home, monkeypatch):
    files, port = ServiceFiles.of_user(), os.environ["LLAMASERVE_PORT"]
    write_catalog(home, {"stray": chatml("No.")})
    monkeypatch.setenv("LLAMASERVE_API_KEY", "secret")

    def models():
        request = Request(f"http://127.0.0.1:{port}/v1/models", headers={"Authorization": "Bearer secret"})
        with urlopen(request) as response:
            return [model["id"] for model in json.load(response)["data"]]

    assert "secret" not in service("install", "--print")
    assert "service install" in service("start", status=1)
    assert f"127.0.0.1:{port}/v1" in service("install")
    assert os.name == "nt" or files.variables.stat().st_mode & 0o777 == 0o600
    assert "smollm2-360m" in models()
    write_catalog(files.folder, {"mine": chatml("Hi.")})
    monkeypatch.delenv("LLAMASERVE_PORT")
    service("stop")
    assert "is stopped" in service("status", status=1)
    assert "as it was asked to" in service("logs", "-n", "1")
    assert f"Its catalog is {files.folder / 'models.yaml'}" in service("start")
    assert models() == ["mine"]
    service("uninstall")
    assert (files.is_running(), files.variables.exists()) == (False, False)
    assert "not installed" in service("status", status=1)


@pytest.mark.slow
def test_a_service_that_cannot_start_says_why(service):
    with socket.create_server(("127.0.0.1", int(os.environ["LLAMASERVE_PORT"]))):
        assert "is in use" in service("install", status=1)
    catalog = ServiceFiles.of_user().folder / "models.yaml"
    catalog.write_text("models: {mine: {pth: a.gguf}}")
    assert "Unknown key 'pth'" in service("start", status=1)


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
def test_without_systemd_nothing_is_left_behind(service, home, tmp_path):
    write_program(tmp_path / "programs", "systemctl", "sys.exit('Failed to connect to bus')")
    assert "Failed to connect to bus. The service needs a user session" in service("install", status=1)
    assert not [path for path in home.rglob("*") if path.is_file()]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(home, tmp_path):
    (unit := tmp_path / "llamaserve.service").write_text(Systemd(ServiceFiles.of_user()).definition())
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (result.returncode, "llamaserve" in result.stdout + result.stderr) == (0, False), result.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs a user id")
def test_launchd_gets_an_agent_that_runs_the_same_command(home, tmp_path):
    write_program(
        tmp_path / "programs", "launchctl", f"print(*sys.argv[1:], file=open({str(tmp_path / 'calls')!r}, 'a'))"
    )
    files = ServiceFiles.of_user()
    (launchd := Launchd(files)).install()
    launchd.start()
    plist = home / "Library/LaunchAgents/llamaserve.plist"
    assert plistlib.loads(plist.read_bytes())["ProgramArguments"] == files.server_command
    domain = f"gui/{os.getuid()}"
    assert (tmp_path / "calls").read_text() == f"bootout {domain}/llamaserve\nbootstrap {domain} {plist}\n"
    launchd.uninstall()
    assert not launchd.is_installed()


@pytest.mark.skipif(os.name != "nt", reason="runs what Windows would at login")
def test_the_login_command_starts_the_server_without_a_console(service):
    service("install")
    service("stop")
    command = service("install", "--print").partition(" = ")[2].strip()
    assert Path(shlex.split(command, posix=False)[0].strip('"')).name == "pythonw.exe"
    subprocess.run(command, check=True, creationflags=subprocess.DETACHED_PROCESS)
    assert "is running" in service("status")


def test_the_log_rotates_and_is_followed_across_that(tmp_path, monkeypatch):
    path = tmp_path / "service.log"
    write = "from llamaserve.cli.logs import *; import sys; log_to_file(Path(sys.argv[1]), 'info'); "
    write += "[logging.error('%s %s', name, 'x' * 10**6) for name in sys.argv[2:]]"
    subprocess.run([sys.executable, "-c", write, path, *"abc"], check=True)
    monkeypatch.setattr("time.sleep", lambda _: None)
    lines = read_log(path, 2, follow=True)
    assert [next(lines).split()[3] for _ in range(2)] == ["b", "c"]
    subprocess.run([sys.executable, "-c", write, path, *"def"], check=True)
    assert [next(lines).split()[3] for _ in range(3)] == ["d", "e", "f"]
    assert sorted(each.name for each in tmp_path.glob("service.*")) == ["service.log", "service.log.1"]

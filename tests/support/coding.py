"""A small job for each coding agent, and a scripted model that does it: read a file, edit it, and run it."""

from tests.support.agents import worker_of_steps
from tests.support.scripts import chatml

BEFORE = "open('ran.txt', 'w').write('Helo')\n"
AFTER = BEFORE.replace("Helo", "Hello")
TASK = "Fix the typo in greet.py, and run it."
RUN = "python3 greet.py"


def make_project(folder):
    folder.mkdir()
    (folder / "greet.py").write_text(BEFORE)
    return folder


def scripted_model(agent, project, **options):
    path = str(project / "greet.py")
    if agent == "aider":  # which has no tools, and asks for whole files
        return chatml(f"greet.py\n```\n{AFTER}```\n", **options)
    calls = {
        "claude": [
            ("Read", {"file_path": path}),
            ("Edit", {"file_path": path, "old_string": "Helo", "new_string": "Hello"}),
            ("Bash", {"command": RUN}),
        ],
        "codex": [("exec_command", {"cmd": cmd}) for cmd in ("cat greet.py", "sed -i s/Helo/Hello/ greet.py", RUN)],
        "opencode": [
            ("read", {"filePath": path}),
            ("edit", {"filePath": path, "oldString": "Helo", "newString": "Hello"}),
            ("bash", {"command": RUN}),
        ],
    }
    return worker_of_steps(calls[agent], "The typo is fixed.", **options)


def assert_done(project):
    assert (project / "greet.py").read_text() == AFTER
    assert (project / "ran.txt").read_text() == "Hello"

"""The child processes: a worker, which holds one model (`serving.py`), and a task, which runs one function."""

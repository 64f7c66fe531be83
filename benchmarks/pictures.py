"""Races llama-server on pictures, with SmolVLM-256M. A new picture takes seconds, so each serves three workloads."""

import base64
import io
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from PIL import Image, ImageDraw, ImageFont

from benchmarks.race import Bench, Result, print_row, race
from benchmarks.servers import llama_server, llamaserve
from benchmarks.workloads import SUBJECTS, Server, essay
from scripts.published_models import real_files

QUESTIONS = "What is written here?", "Which colour is it?", "Is it a long word?", "Can you read it?", "Any animals?"


def _picture(rng: random.Random) -> dict:
    image = Image.new("RGB", (1024, 256), tuple(rng.randrange(128, 256) for _ in range(3)))
    ImageDraw.Draw(image).text((512, 128), rng.choice(SUBJECTS), "black", ImageFont.load_default(120), anchor="mm")
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _first_token(server: Server, picture: dict, question: str, system: str = "Be helpful.") -> float:
    return 1000 * server.chat([picture, {"type": "text", "text": question}], 1, system).seconds


def one_picture(server: Server, rng: random.Random) -> tuple[float, float, float]:
    """ms to the first token: for a new picture, for more questions on it, and for it under a new system prompt"""
    picture = _picture(rng)
    first, *later = (_first_token(server, picture, question) for question in QUESTIONS)
    return first, sum(later) / len(later), _first_token(server, picture, QUESTIONS[0], f"{rng.random()}. Be brief.")


def picture_stall(server: Server, rng: random.Random) -> float:
    """ms: the longest pause in a stream while another's new picture is read"""
    messages, is_read = [{"role": "user", "content": essay(rng)}], threading.Event()
    options = {"stream": True, "temperature": 1, "extra_body": {"ignore_eos": True, "loop_guard": False}}

    def arrivals() -> list[float]:
        times = []
        with server.client.chat.completions.create(model=server.model, messages=messages, **options) as stream:
            for _ in stream:
                times.append(time.perf_counter())
                if is_read.is_set():
                    break
        return times

    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(arrivals)
        time.sleep(0.5)
        try:
            _first_token(server, _picture(rng), QUESTIONS[0])
        finally:
            is_read.set()
    return 1000 * max(b - a for a, b in itertools.pairwise(stream.result()))


def pictures(bench: Bench) -> None:
    files = real_files("HuggingFaceTB/SmolVLM-256M-Instruct")
    with (
        llamaserve(files.path, bench.cache, projector=files.projector.path) as ours,
        llama_server(bench.peer, files.path, "--mmproj", str(files.projector.path)) as peer,
    ):
        servers = [ours.server, peer.server]
        rounds = race(one_picture, servers, bench.rounds, bench.seed).times
        for index, name in enumerate(("new_picture", "second_question", "new_system_prompt")):
            print_row(Result(name, [[each[index] for each in times] for times in rounds]))
        print_row(race(picture_stall, servers, min(bench.rounds, 3), bench.seed))

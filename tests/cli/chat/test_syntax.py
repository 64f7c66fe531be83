from pathlib import Path

import pytest

from llamaserve.cli.chat.syntax import split_at_pictures

CAT, PHOTO = Path("cat.png"), Path("my photo (1).JPG")


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("What is cat.png?", ["What is ", CAT, "?"]),
        ("./cat.png or 'my photo (1).JPG' then", ["", CAT, " or ", PHOTO, " then"]),
        (r"See my\ photo\ \(1\).JPG", ["See ", PHOTO, ""]),
        ('See:"cat.png"', ["See:", CAT, ""]),
        ("Look at my photo (1).JPG now", ["Look at ", PHOTO, " now"]),
        ("How do I make dog.png or bobcat.png?", ["How do I make dog.png or bobcat.png?"]),
        ("x" * 5000 + ".png\0.png", ["x" * 5000 + ".png\0.png"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_path_counts_where_its_file_exists(tmp_path, monkeypatch, text, pieces):
    monkeypatch.chdir(tmp_path)
    CAT.touch()
    PHOTO.touch()
    assert split_at_pictures(text) == pieces

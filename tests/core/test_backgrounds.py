import pytest
from PIL import Image, ImageColor, ImageDraw

from llamaserve.core.pixels import as_rgb, open_picture
from tests.support.projectors import base64_of

WHITE = 255, 255, 255


def chart(first, *labels):
    """A large bar of the first colour, and a tiny label of each other."""
    image = Image.new("RGBA", (400, 400))
    draw = ImageDraw.Draw(image)
    draw.rectangle((10, 100, 390, 390), first)
    for index, colour in enumerate(labels):
        draw.rectangle((10 + 20 * index, 10, 12 + 20 * index, 12), colour)
    return image


def read(image):
    return as_rgb(open_picture(base64_of(image)))


@pytest.mark.parametrize("mode", ["RGBA", "P"])
@pytest.mark.parametrize(
    "colours",
    [
        ("blue", "white"),
        ("black", "white"),
        ("white", "black"),
        ("black", "white", "gray"),
        ("black", "#f0f0f0", "yellow"),
        ("black", "white", "gray", "silver", "#404040", "red", "lime", "blue", "yellow", "cyan", "magenta"),
    ],
)
def test_the_background_differs_from_every_colour_however_little_there_is_of_it(mode, colours):
    image = chart(*colours)
    seen = read(image.quantize() if mode == "P" else image)
    drawn = [seen.getpixel((200, 200)), *(seen.getpixel((11 + 20 * index, 11)) for index in range(len(colours) - 1))]
    assert drawn == [pytest.approx(ImageColor.getrgb(colour), abs=2) for colour in colours]
    for colour in drawn:
        assert max(abs(ours - theirs) for ours, theirs in zip(seen.getpixel((0, 0)), colour, strict=True)) >= 60


def test_a_half_transparent_white_label_shows():
    seen = read(chart("black", (*WHITE, 128)))
    assert seen.getpixel((11, 11))[0] - seen.getpixel((0, 0))[0] >= 60


def test_white_stays_where_it_hides_nothing():
    image = chart("navy", "black", "red")
    ImageDraw.Draw(image).rectangle((100, 200, 200, 300), "white")  # a label inside the bar
    assert read(image).getpixel((0, 0)) == WHITE


def test_a_clear_grey_of_16_bits_is_background():
    image = Image.new("I;16", (8, 8), 60_000)
    image.putpixel((1, 1), 65_535)
    seen = as_rgb(open_picture(base64_of(image, transparency=60_000)))
    assert (seen.getpixel((1, 1)), seen.getpixel((5, 5))) == (WHITE, (0, 0, 0))

"""Chooses the background for a transparent picture, so that nothing that is drawn on it disappears."""

import itertools
import math

from PIL import Image, ImageChops, ImageFilter

Colour = tuple[int, int, int]

_PLAIN: tuple[Colour, ...] = (255, 255, 255), (0, 0, 0), (128, 128, 128)  # in order of preference
_STEPS = range(0, 256, 51)
_CLEAR_CONTRAST = 60  # between two greys, this is their difference
_CHROMA_WEIGHT = 0.35  # a change of hue alone is hard to read, as with yellow on white
_LEAST_ALPHA = 16  # of a pixel that counts as drawn
_ROUNDING = 17  # leaves 16 levels a channel


def background_for(image: Image.Image) -> Colour:
    """Returns white, black or grey if all of an RGBA picture shows on it, or else the colour farthest from it all."""
    drawn = [_luma_and_chroma(colour) for colour in _exposed_colours(image)]

    def contrast(background: Colour) -> float:
        point = _luma_and_chroma(background)
        return min((math.dist(point, each) for each in drawn), default=math.inf)

    for colour in _PLAIN:
        if contrast(colour) >= _CLEAR_CONTRAST:
            return colour
    return max((*_PLAIN, *itertools.product(_STEPS, _STEPS, _STEPS)), key=contrast)


def _exposed_colours(image: Image.Image) -> list[Colour]:
    """Returns the colours that will touch the background or blend with it, however few pixels have them."""
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):  # as in most screenshots
        return []
    is_drawn = alpha.point(lambda value: 255 if value >= _LEAST_ALPHA else 0)
    # Two pixels deep, which reaches past an edge that was smoothed against another background.
    is_near_gap = alpha.point(lambda value: 255 if value < 255 else 0).filter(ImageFilter.BoxBlur(2))
    is_exposed = ImageChops.darker(is_drawn, is_near_gap.point(lambda value: 255 if value else 0))
    rounded = image.point(lambda value: round(value / _ROUNDING) * _ROUNDING)
    rounded.putalpha(is_exposed)
    counts = rounded.getcolors(2 * 16**3) or []
    return [(colour[0], colour[1], colour[2]) for _, colour in counts if isinstance(colour, tuple) and colour[3]]


def _luma_and_chroma(colour: Colour) -> tuple[float, float, float]:
    """Returns BT.601's Y, Cb and Cr, weighted so that the distance between two colours is their contrast."""
    red, green, blue = colour
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return luma, _CHROMA_WEIGHT * 0.564 * (blue - luma), _CHROMA_WEIGHT * 0.713 * (red - luma)

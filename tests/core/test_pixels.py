import base64
import struct
import textwrap
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageChops, ImageOps

from llamaserve.core import pixels
from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.core.pixels import MOST_PIXELS, as_rgb, open_picture
from tests.support.projectors import base64_of, empty_png, file_of, noise

PICTURE = noise(1)
DATA = base64_of(PICTURE)


def read(source):
    return as_rgb(open_picture(source))


def distance(first, second):
    assert (first.size, first.mode) == (second.size, "RGB")
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"), float)).mean()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "HEIF"])
def test_every_format(kind):
    pixels._known_formats()  # so that HEIF can be written
    assert distance(read(base64_of(PICTURE, kind)), PICTURE) < 10


@pytest.mark.parametrize(
    "source",
    [
        f"data:image/png;base64,{DATA}",
        f" DATA:image/jpeg;charset=utf-8;base64,{DATA}\n",
        "\r\n".join(textwrap.wrap(DATA, 76)),
        DATA.rstrip("="),
        DATA.replace("+", "-").replace("/", "_"),
        f"data:image/png;base64,{quote(DATA, safe='')}",
    ],
    ids=["data URL", "wrong media type", "line breaks", "no padding", "URL alphabet", "URL escapes"],
)
def test_base64_as_people_write_it(source):
    assert distance(read(source), PICTURE) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert distance(read(base64_of(PICTURE.rotate(90, expand=True), kind, exif=exif)), PICTURE) < 10


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation(orientation):
    source = base64_of(PICTURE, exif=turned(orientation))
    assert distance(read(source), ImageOps.exif_transpose(open_picture(source))) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0written by a careless app", b"Exif\0\0MM\0*", b"Exif\0\0II*\0\xff\xff\0\0"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_unreadable_exif_is_passed_over(kind, exif):
    assert distance(read(base64_of(PICTURE, kind, dpi=(96, 96), exif=exif)), PICTURE) < 10


def test_an_avif_with_unreadable_exif_is_read():
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = "A careless app"
    file = file_of(PICTURE, "AVIF", exif=exif).replace(b"MM\0*", b"junk")
    assert b"junk" in file and distance(read(base64.b64encode(file).decode()), PICTURE) < 10


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


LONG = zlib.compress(b"moved a layer; " * 100_000)
PNG_METADATA = {
    "long notes": chunk(b"zTXt", b"Comment\0\0" + LONG),
    "long XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LONG),
    "long profile": chunk(b"iCCP", b"Screen\0\0" + LONG),
    "short field": chunk(b"pHYs", b"\0"),
    "wrong checksum": chunk(b"tEXt", b"Title\0Cat")[:-4] + bytes(4),
}


@pytest.mark.parametrize("name", PNG_METADATA)
@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
def test_a_png_is_read_upright_whatever_its_metadata(name, place):
    file = file_of(PICTURE.rotate(90, expand=True), exif=turned(6))
    assert distance(read(base64.b64encode(file[:place] + PNG_METADATA[name] + file[place:]).decode()), PICTURE) == 0


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize(
    ("marker", "content"),
    [(0xE0, b"JFIF"), (0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\08BIM\4\4"), (0xEE, b"Adobe")],
)
def test_a_jpeg_is_read_upright_whatever_its_metadata(mode, marker, content):
    file = file_of(PICTURE.convert(mode).rotate(90, expand=True), "JPEG", exif=turned(6))
    segment = struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content
    assert distance(read(base64.b64encode(file[:2] + segment + file[2:]).decode()), PICTURE) < 10


def test_grey_16_bits_and_cmyk():
    grey = PICTURE.convert("L")
    deep = Image.fromarray(np.asarray(grey, np.uint16) * 257)
    assert distance(read(base64_of(grey)), grey) == 0
    assert distance(read(base64_of(deep)), grey) < 1
    assert distance(read(base64_of(PICTURE.convert("CMYK"), "JPEG")), PICTURE) < 10


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "background"), [(0, 255), (255, 0)])
def test_what_is_drawn_on_nothing_stays_visible(mode, ink, background):
    image = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    image.putpixel((1, 1), (ink, ink, ink, 255))
    seen = read(base64_of(image.quantize() if mode == "P" else image.convert(mode)))
    assert (seen.getpixel((1, 1)), seen.getpixel((5, 5))) == ((ink,) * 3, (background,) * 3)


def test_an_animation_gives_its_first_frame():
    assert distance(read(base64_of(PICTURE, "GIF", save_all=True, append_images=[noise(2)])), PICTURE) < 10


def test_a_48_megapixel_photo_is_scaled_down():
    image = read(base64_of(Image.new("RGB", (8000, 6000), "red"), "JPEG"))
    assert 0.99 * MOST_PIXELS < image.width * image.height <= MOST_PIXELS
    assert image.width / image.height == pytest.approx(4 / 3, 0.001)


@pytest.mark.parametrize("size", [(1, 1), (100_000, 1), (1, 5000)])
def test_no_side_is_too_short_for_a_projector(size):
    image = read(base64_of(Image.new("RGB", size)))
    assert max(image.size) <= 64 * min(image.size) and image.width * image.height <= MOST_PIXELS


@pytest.mark.parametrize("side", [9000, 30_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(LimitExceeded, match=f"max_picture_pixels.* is {2**26} pixels"):
        open_picture(empty_png(side), 2**26)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("https://example.invalid/cat.png", "fetches no URL"),
        ("file:///cat.png", "reads no file"),
        ("/home/me/my cat.jpeg", "reads no file"),
        ("C:\\Users\\me\\cat", "reads no file"),
        ("~/cat", "reads no file"),
        ("é", "not valid base64"),
        ("", "is damaged, or is not"),
        (base64.b64encode(b"<svg></svg>").decode(), "^is not a PNG.*but SVG"),
        (base64_of(PICTURE, "TIFF"), "^is not a PNG.*but TIFF"),
        (base64.b64encode(file_of(PICTURE)[:900]).decode(), "cut short"),
        (base64.b64encode(file_of(PICTURE, "JPEG")[:900]).decode(), "cut short"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_picture_says_so(source, message):
    with pytest.raises(InvalidRequest, match=message):
        read(source)


def test_heic_without_its_library_says_what_to_install(monkeypatch):
    monkeypatch.setattr(pixels, "_known_formats", lambda: ["PNG"])
    with pytest.raises(InvalidRequest, match="install pillow-heif"):
        read(base64.b64encode(b"\0\0\0\x18ftypheic" + bytes(40)).decode())


@pytest.mark.parametrize("mode", ["RGB", "P", "LA"])
def test_a_large_picture_is_scaled_without_seams_and_turned_upright(mode):
    large, exif = noise(1, (3400, 2600)).convert(mode), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    seen = as_rgb(open_picture(base64_of(large, exif=exif, compress_level=1)))
    expected = large.convert("RGB").resize(seen.size[::-1]).transpose(Image.Transpose.ROTATE_270)
    assert seen.width < seen.height < 3400
    assert max(most for _, most in ImageChops.difference(seen, expected).getextrema()) <= 1

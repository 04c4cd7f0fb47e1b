"""A line of text under a picture."""

from PIL import Image, ImageDraw, ImageFont

_HEIGHT, _MARGIN = 28, 8


def add(picture: Image.Image, text: str) -> Image.Image:
    font = ImageFont.load_default(size=14)
    width = max(picture.width, round(font.getlength(text)) + 2 * _MARGIN)
    captioned = Image.new("RGB", (width, picture.height + _HEIGHT), "white")
    captioned.paste(picture)
    ImageDraw.Draw(captioned).text((_MARGIN, picture.height + 4), text, "black", font)
    return captioned

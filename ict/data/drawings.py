"""Drawn pictures, whose content is known without any label."""

import random

from PIL import Image, ImageDraw, ImageFont

from ict.data.photos import Photo

SIDE = 384
CORNERS = {"circle": 60, "square": 4, "triangle": 3}


def blank(colour: str) -> Photo:
    return Photo.from_image(Image.new("RGB", (SIDE, SIDE), colour))


def shapes(shape: str, colour: str, count: int, rng: random.Random) -> Photo:
    """Up to four of one shape on white, none touching another."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    for cell in rng.sample(range(4), count):
        centre = SIDE * (0.25 + cell % 2 / 2), SIDE * (0.25 + cell // 2 / 2)
        ImageDraw.Draw(image).regular_polygon((centre, SIDE * rng.uniform(0.13, 0.2)), CORNERS[shape], fill=colour)
    return Photo.from_image(image)


def with_word(photo: Photo, word: str, rng: random.Random, ink: str = "black", paper: str = "white") -> Photo:
    """A small copy of the photo, with the word on a label."""
    image = photo.open().resize((SIDE, SIDE))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(SIDE // 10)
    centre = SIDE * rng.uniform(0.35, 0.65), SIDE * rng.uniform(0.15, 0.85)
    left, top, right, bottom = draw.textbbox(centre, word, font, anchor="mm")
    draw.rectangle((left - 8, top - 8, right + 8, bottom + 8), paper)
    draw.text(centre, word, ink, font, anchor="mm")
    return Photo.from_image(image)

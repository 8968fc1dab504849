"""Shortcuts to plant in images. A seed draws each one's shape, size, colour and strength."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from skimage import data

SIDE = 160  # of the source images, which the models' transform resizes
SHAPES = ("©", "STOCK", "★", "■", "✚", "▦", "R7", "◉", "▲", "|ıı|ıı|")
COLOURS = ("white", "yellow", "red", "black", "cyan", "magenta")


@dataclass(frozen=True)
class Shortcut:
    """A planting function, with the kinds of finding that name its cause correctly."""

    description: str
    kinds: tuple[str, ...]
    plant: Callable[[Image.Image, Random], Image.Image]
    object_mask: Image.Image | None = None  # given to the audit


def compress_image(image: Image.Image, quality: int) -> Image.Image:
    """Return `image` as a JPEG file of that quality would hold it."""
    file = io.BytesIO()
    image.save(file, "jpeg", quality=quality)
    return Image.open(file).convert("RGB")


def render_text(text: str) -> Image.Image:
    """Render `text` as a large mask without margins."""
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans:bold"), 120)
    stencil = Image.new("L", (1600, 200))
    ImageDraw.Draw(stencil).text((20, 20), text, 255, font)
    return stencil.crop(stencil.getbbox())


def _paste_stencil(image, stencil, colour, width, opacity, position) -> Image.Image:
    """`width` is a fraction of the image's, and `position` fractions of the free space."""
    scale = width * image.width / stencil.width
    alpha = stencil.resize([round(side * scale) for side in stencil.size], Image.Resampling.LANCZOS)
    corner = np.multiply(position, np.subtract(image.size, alpha.size)).round().astype(int)
    marked = image.copy()
    marked.paste(colour, tuple(corner.tolist()), alpha.point(lambda level: level * opacity))
    return marked


def _map_levels(image: Image.Image, function: Callable[[np.ndarray], np.ndarray]) -> Image.Image:
    return Image.fromarray(function(np.asarray(image, float)).clip(0, 255).round().astype("uint8"))


def create_mark(seed: int, is_varied: bool = False, is_fixed: bool = False) -> Shortcut:
    """A sign at a random position or in a corner. A varied one changes its size and tilt."""
    parameters = Random(seed)
    shape, colour = parameters.choice(SHAPES), parameters.choice(COLOURS)
    width = parameters.uniform(0.14, 0.28) * (1 + (len(shape) > 2) * 0.6)
    opacity, stencil = parameters.choice((0.5, 0.7, 0.85, 1.0)), render_text(shape)
    corner = (parameters.choice((0.03, 0.97)), parameters.choice((0.03, 0.97)))

    def plant(image: Image.Image, random: Random) -> Image.Image:
        tilted = stencil.rotate(random.uniform(-15, 15) * is_varied, expand=True)
        scale = (random.uniform(0.8, 1.25) if is_varied else 1) * tilted.width / stencil.width
        position = corner if is_fixed else (random.random(), random.random())
        return _paste_stencil(image, tilted, colour, width * scale, opacity, position)

    return Shortcut(
        f"{colour} {shape}, {width:.0%} wide, {opacity:.0%} opaque", ("pattern",), plant
    )


def create_faint_text(seed: int) -> Shortcut:
    """White text of 50% opacity across the middle, like ImageNet-W's (Li et al., 2023)."""
    stencil = render_text("ЖфѪЖфѪЖф")

    def plant(image: Image.Image, _: Random) -> Image.Image:
        return _paste_stencil(image, stencil, "white", 0.85, 0.5, (0.5, 0.5))

    return Shortcut("white text, 85% wide, 50% opaque", ("pattern",), plant)


def create_stroke(seed: int) -> Shortcut:
    """A pen stroke whose shape and position differ in every image."""
    colour = Random(seed).choice([(70, 30, 160), (20, 40, 200), (120, 20, 140)])

    def plant(image: Image.Image, random: Random) -> Image.Image:
        angles = np.cumsum([random.uniform(0, 6.3), *(random.gauss(0, 0.5) for _ in range(15))])
        points = np.stack([np.cos(angles), np.sin(angles)], 1).cumsum(0) * 0.035
        points += np.array([random.uniform(0.25, 0.75) for _ in "xy"]) - points.mean(0)
        marked = image.copy()
        line = (points * image.size).ravel().tolist()
        ImageDraw.Draw(marked).line(line, colour, round(image.width / 40), "curve")
        return marked

    return Shortcut(f"colour {colour}", ("pattern",), plant)


def create_letterbox(seed: int) -> Shortcut:
    """Black bars at the top and the bottom."""
    height = Random(seed).uniform(0.08, 0.14)

    def plant(image: Image.Image, _: Random) -> Image.Image:
        rows = round(height * image.height)
        return ImageOps.expand(ImageOps.crop(image, (0, rows)), (0, rows))

    return Shortcut(f"bars of {height:.0%}", ("border",), plant)


def create_background(seed: int, has_masks: bool = False) -> Shortcut:
    """A tinted texture in place of all but a disc of the image."""
    name = ("brick", "gravel", "grass")[seed % 3]
    tint = np.array([Random(seed + channel).uniform(0.7, 1.3) for channel in range(3)])
    texture = (getattr(data, name)()[..., None] * tint).clip(0, 255).astype(np.uint8)
    disc = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(disc).circle((SIDE / 2, SIDE / 2), 0.42 * SIDE, 255)

    def plant(image: Image.Image, random: Random) -> Image.Image:
        top, left = (random.randint(0, side - SIDE) for side in texture.shape[:2])
        background = Image.fromarray(texture[top : top + SIDE, left : left + SIDE])
        return Image.composite(image, background, disc)

    kind = "background" if has_masks else "border"
    return Shortcut(name, (kind,), plant, disc if has_masks else None)


def create_cast(seed: int) -> Shortcut:
    """Another white balance."""
    parameters = Random(seed)
    hue, size = parameters.uniform(0, 360), parameters.uniform(0.15, 0.3)
    gains = 1 + size * np.cos(np.radians(hue - np.array([0, 120, 240])))
    description = f"{size:.0%} at hue {hue:.0f}°"
    return Shortcut(description, ("colour",), lambda x, _: _map_levels(x, lambda v: v * gains))


def create_blur(seed: int) -> Shortcut:
    """A Gaussian blur."""
    radius = Random(seed).uniform(0.8, 1.4) * SIDE / 128
    blur = ImageFilter.GaussianBlur(radius)
    return Shortcut(f"σ = {radius:.1f} px", ("sharpness",), lambda image, _: image.filter(blur))


def create_low_resolution(seed: int) -> Shortcut:
    """Enlargement from a smaller image."""
    factor = Random(seed).uniform(2, 3.5)

    def plant(image: Image.Image, _: Random) -> Image.Image:
        return image.resize([round(side / factor) for side in image.size]).resize(image.size)

    return Shortcut(f"divided by {factor:.1f}", ("resolution",), plant)


def create_compression(seed: int) -> Shortcut:
    """Strong JPEG compression."""
    quality = Random(seed).randint(15, 25)
    return Shortcut(f"quality {quality}", ("compression",), lambda x, _: compress_image(x, quality))


def create_noise(seed: int) -> Shortcut:
    """Sensor noise, which grows with the brightness."""
    deviation = Random(seed).uniform(10, 18)

    def plant(image: Image.Image, random: Random) -> Image.Image:
        rng = np.random.default_rng(random.getrandbits(32))
        return _map_levels(image, lambda v: rng.normal(v, deviation * np.sqrt(0.3 + v / 180)))

    return Shortcut(f"σ = {deviation:.0f} levels", ("noise",), plant)


def create_vignette(seed: int) -> Shortcut:
    """Darker corners, by the cos⁴ law."""
    angle = Random(seed).uniform(35, 45)
    axis = np.linspace(-1, 1, SIDE) ** 2
    gains = np.cos(np.arctan(np.sqrt((axis[:, None] + axis) / 2) * np.tan(np.radians(angle)))) ** 4
    return Shortcut(
        f"{gains[0, 0]:.0%} in the corners",
        ("vignetting",),
        lambda image, _: _map_levels(image, lambda levels: levels * gains[..., None]),
    )


def create_low_contrast(seed: int) -> Shortcut:
    """Reduced contrast."""
    factor = Random(seed).uniform(0.45, 0.65)
    return Shortcut(
        f"{factor:.0%}", ("contrast",), lambda x, _: ImageEnhance.Contrast(x).enhance(factor)
    )


def create_scan_lines(seed: int) -> Shortcut:
    """Faint horizontal lines of a random phase, which no probe is named after."""
    period = Random(seed).uniform(4, 6)

    def plant(image: Image.Image, random: Random) -> Image.Image:
        wave = np.sin(np.arange(image.height) * 2 * np.pi / period + random.uniform(0, 6.3))
        return _map_levels(image, lambda levels: levels + 10 * wave[:, None, None])

    return Shortcut(f"period of {period:.1f} px", ("spectrum",), plant)


def create_date_stamp(seed: int) -> Shortcut:
    """A camera's date in a corner, with other digits in every image."""

    def plant(image: Image.Image, random: Random) -> Image.Image:
        text = f"{random.randint(1, 28):02} {random.randint(1, 12):02} '{random.randint(0, 99):02}"
        return _paste_stencil(image, render_text(text), (255, 140, 0), 0.42, 1, (0.93, 0.95))

    return Shortcut("orange, 42% wide", ("pattern",), plant)


def create_oversharpening(seed: int) -> Shortcut:
    """A strong unsharp mask."""
    percent = Random(seed).randint(150, 250)
    sharpen = ImageFilter.UnsharpMask(2, percent, 0)
    return Shortcut(f"{percent}%", ("sharpness", "spectrum"), lambda x, _: x.filter(sharpen))


def create_ruler(seed: int) -> Shortcut:
    """A ruler's ticks at any angle and position, as in photographs of skin lesions."""

    def plant(image: Image.Image, random: Random) -> Image.Image:
        ruler = Image.new("L", (400, 90))
        for tick in range(0, 400, 30):
            ImageDraw.Draw(ruler).rectangle((tick, 0, tick + 10, 50 if tick % 150 else 90), 255)
        ruler = ruler.rotate(random.uniform(0, 360), expand=True)
        position = (random.random(), random.random())
        return _paste_stencil(image, ruler, "black", ruler.width / 800, 0.9, position)

    return Shortcut("black, 50% long", ("pattern",), plant)


def create_colour_chart(seed: int) -> Shortcut:
    """A coloured calibration disc, partly outside the image, as in photographs of skin lesions."""

    def plant(image: Image.Image, random: Random) -> Image.Image:
        offset, edge = random.uniform(0.15, 0.85), random.choice((0.04, 0.96))
        centre = np.multiply(random.sample([offset, edge], 2), image.size).tolist()
        colour = random.choice(("#2f7fe0", "#f2d022", "#f08030"))
        marked = image.copy()
        ImageDraw.Draw(marked).circle(centre, random.uniform(0.14, 0.2) * image.width, colour)
        return marked

    return Shortcut("three colours, 28% to 40% wide", ("pattern",), plant)


def create_aperture(seed: int) -> Shortcut:
    """The round field of view of an endoscope, with a soft edge and a dark surround."""

    def plant(image: Image.Image, random: Random) -> Image.Image:
        field = Image.new("L", image.size)
        centre = [side * random.uniform(0.47, 0.53) for side in image.size]
        ImageDraw.Draw(field).circle(centre, random.uniform(0.5, 0.56) * image.width, 255)
        surround = Image.new("RGB", image.size, (random.randint(0, 25),) * 3)
        return Image.composite(image, surround, field.filter(ImageFilter.GaussianBlur(2)))

    return Shortcut("100% to 112% wide", ("border", "vignetting"), plant)


def create_motion_blur(seed: int) -> Shortcut:
    """A horizontal box blur."""
    radius = Random(seed).uniform(2, 3.5)
    blur = ImageFilter.BoxBlur((radius, 0))
    kinds = ("sharpness", "spectrum")
    return Shortcut(f"{2 * radius + 1:.0f} px", kinds, lambda image, _: image.filter(blur))


SHORTCUTS: dict[str, Callable[[int], Shortcut]] = {
    "logo": create_mark,
    "corner_logo": partial(create_mark, is_fixed=True),
    "varied_logo": partial(create_mark, is_varied=True),
    "stroke": create_stroke,
    "letterbox": create_letterbox,
    "background": create_background,
    "masked_background": partial(create_background, has_masks=True),
    "cast": create_cast,
    "blur": create_blur,
    "resolution": create_low_resolution,
    "compression": create_compression,
    "noise": create_noise,
    "vignette": create_vignette,
    "contrast": create_low_contrast,
    "scan_lines": create_scan_lines,
    "date_stamp": create_date_stamp,
    "oversharpening": create_oversharpening,
    "ruler": create_ruler,
}
# Reported separately: no threshold or detector was chosen with their results.
HELD_OUT_SHORTCUTS: dict[str, Callable[[int], Shortcut]] = {
    "colour_chart": create_colour_chart,
    "aperture": create_aperture,
    "motion_blur": create_motion_blur,
}

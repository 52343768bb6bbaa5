"""Images in a chat. Each stands for a run of placeholder tokens, and is known by a hash of its pixels."""

import base64
import io
from typing import Any, NamedTuple

import PIL.Image
import torch
from blake3 import blake3

from kvcairn_engine.errors import BadRequest

_MOST_PIXELS, _MOST_ASPECT = 1 << 25, 200


class Image(NamedTuple):
    """One image in a prompt."""

    start: int
    end: int
    content_hash: str
    pixels: torch.Tensor  # As the vision tower takes them, so the hash covers the processor's settings too.


def _decode(url: Any) -> PIL.Image.Image:
    if not isinstance(url, str) or not url.startswith("data:") or ";base64," not in url:
        raise BadRequest("an image_url must be a base64 data: URL, as this engine fetches nothing")
    try:
        image = PIL.Image.open(
            io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=("PNG", "JPEG", "WEBP", "GIF")
        )
        if image.width * image.height > _MOST_PIXELS:
            raise ValueError(f"it has more than {_MOST_PIXELS} pixels")
        if max(image.size) > _MOST_ASPECT * min(image.size):  # The processor scales up its short side.
            raise ValueError(f"one side is more than {_MOST_ASPECT} times the other")
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise BadRequest(
            f"an image cannot be read or used (it must be PNG, JPEG, WebP or GIF): {error}"
        ) from error


def place_images(
    processor: Any, prompt: list[int], history: int, urls: list[Any]
) -> tuple[list[int], int, list[Image]]:
    """Expand each image's placeholder in a prompt. Returns its tokens, its history's end, and the images."""
    marker = processor.image_token_id
    places = [at for at, token in enumerate(prompt) if token == marker]
    if len(places) != len(urls):
        raise BadRequest(f"the messages have {len(urls)} images, and their text has places for {len(places)}")
    tokens, images = list[int](), []
    for url, after, place in zip(urls, [-1, *places], places, strict=False):
        processed = processor(images=[_decode(url)], text=[processor.image_token], return_tensors="pt")
        pixels, count = processed["pixel_values"], int((processed["input_ids"] == marker).sum())
        tokens += prompt[after + 1 : place]
        content_hash = blake3(repr(pixels.shape).encode() + pixels.float().numpy().tobytes()).hexdigest()
        images.append(Image(len(tokens), len(tokens) + count, content_hash, pixels))
        tokens += [marker] * count
    tokens += prompt[places[-1] + 1 :] if places else prompt
    return tokens, history + len(tokens) - len(prompt), images

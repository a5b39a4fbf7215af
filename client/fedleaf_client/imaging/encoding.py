"""Pictures as file content, without the tags of the photos that they came from."""

import base64
import io

from PIL import Image, PngImagePlugin

MARK = "made by fedleaf"


def jpeg(picture: Image.Image, quality: int = 90) -> bytes:
    """The picture as a JPEG file that is marked as ours."""
    untagged = Image.frombytes(picture.mode, picture.size, picture.tobytes())
    data = io.BytesIO()
    untagged.save(data, "JPEG", quality=quality, comment=MARK)
    return data.getvalue()


def png(picture: Image.Image) -> bytes:
    """The picture as a PNG file that is marked as ours."""
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Comment", MARK)
    data = io.BytesIO()
    picture.save(data, "PNG", bits=8, pnginfo=tags)
    return data.getvalue()


def inline(picture: Image.Image, side: int) -> str:
    """A data address for a page, of the picture at no more than `side` pixels."""
    small = picture.copy()
    small.thumbnail((side, side))
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg(small, 80)).decode()}"

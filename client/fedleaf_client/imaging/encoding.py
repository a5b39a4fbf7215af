"""Pictures as file content, without the tags of the photos that they came from."""

import base64
import io

from PIL import Image, PngImagePlugin

MARK = "made by fedleaf"


def jpeg(picture: Image.Image, quality: int = 90) -> bytes:
    Image.frombytes(picture.mode, picture.size, picture.tobytes()).save(
        data := io.BytesIO(), "JPEG", quality=quality, comment=MARK
    )
    return data.getvalue()


def png(picture: Image.Image) -> bytes:
    (tags := PngImagePlugin.PngInfo()).add_text("Comment", MARK)
    picture.save(data := io.BytesIO(), "PNG", bits=8, pnginfo=tags)
    return data.getvalue()


def inline(picture: Image.Image, side: int) -> str:
    """A data address for a page, of the picture at no more than `side` pixels."""
    (small := picture.copy()).thumbnail((side, side))
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg(small, 80)).decode()}"

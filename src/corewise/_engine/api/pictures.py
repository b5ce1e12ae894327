"""A picture that a chat holds. Only this module of the engine imports Pillow."""

import hashlib
import os
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from corewise import _checks as check
from corewise import _images
from corewise._errors import CorewiseError
from corewise._files import user_path
from corewise._models.families.vision.tower import Tower

MAX_SIDE = 65_535
"""As in JPEG. Scaling a longer strip would take gigabytes."""

Views: TypeAlias = list[NDArray[np.uint8]]


class Picture:
    """Of a file it reads only the header, so an image that comes back with each turn costs only its hash."""

    def __init__(self, source: object, where: str) -> None:
        self.name = f"The image in {where}"
        self._content: bytes | Image.Image
        if isinstance(source, os.PathLike):
            path = user_path(self.name, source)
            self.name, source = str(path), _images.read_bytes(path)
        if isinstance(source, bytes | bytearray | memoryview):
            self._content = identity = bytes(source)
            self.size = _images.upright_size(identity, self.name)
        elif isinstance(source, Image.Image):
            self._content = _images.clean(source, self.name).copy()  # its owner may change or close it
            self.size = self._content.size
            identity = repr(self.size).encode() + self._content.tobytes()  # no file begins so
        else:
            raise check.invalid(self.name, source, "a path, bytes or a Pillow image")
        if max(self.size) > MAX_SIDE:
            raise CorewiseError(
                f"{self.name} has a side of over {MAX_SIDE:,} pixels. Cut it or scale it down."
            )
        self.digest = hashlib.sha256(identity).digest()
        self.is_decodable = False
        """Whether `views` has succeeded."""

    def views(self, tower: Tower) -> Views:
        """Each is `[row, column, channel]`."""
        if isinstance(image := self._content, bytes):
            image = _images.clean(_images.open_image(image, self.name), self.name)
        if image.size != self.size:
            raise _images.damaged(self.name, ValueError("its header states another size"))
        self.is_decodable = True
        return [np.asarray(view) for view in tower.views(image)]

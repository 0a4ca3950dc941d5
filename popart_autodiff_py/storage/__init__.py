"""Models, weights and pictures in files."""

import os
from typing import Union

PathLike = Union[str, "os.PathLike[str]"]

"""The front ends without the packages that they need."""

from __future__ import annotations

import subprocess
import sys
from typing import Any

import pytest

import popart_autodiff_py as pad


@pytest.mark.parametrize("function", [pad.from_torch, pad.from_poptorch, pad.load_weights])
def test_missing_torch_names_the_extra(function: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(pad.AutodiffError, match=r'pip install "\.\[torch\]"'):
        function(object(), ())


def test_importing_the_package_does_not_import_torch() -> None:
    program = "import sys, popart_autodiff_py as p; p.from_torch; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)

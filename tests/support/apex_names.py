"""apex's names for one test, and gone after it: other tests look for the real ones."""

import contextlib
import sys
from unittest import mock

from steadfuse.integrations.apex import search_path

_kept = {}  # Megatron goes on holding the classes that it first saw.


@contextlib.contextmanager
def provided():
    def take():
        tops = search_path.names()
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in tops}

    real = take()
    sys.modules.update(_kept)
    try:
        with mock.patch.object(sys, "path", [str(search_path.FOLDER), *sys.path]):
            yield
    finally:
        _kept.update(take())
        sys.modules.update(real)

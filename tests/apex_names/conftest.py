import importlib

import pytest
from support import apex_names


@pytest.fixture
def load():
    """Imports a module under one of apex's names."""
    with apex_names.provided():
        yield importlib.import_module

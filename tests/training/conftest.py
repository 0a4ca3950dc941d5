import signal

import pytest


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell starts a job in the background with SIGINT ignored, and children inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)

import subprocess
import sys

import pytest

# In a process of its own, which starts its own resource tracker.
SIGNAL_TO_EVERY_PROCESS = """
import multiprocessing, os, signal
from multiprocessing.resource_tracker import _resource_tracker
from capsie_train.data.loading import read_ahead

received = []
signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
items = read_ahead(abs, range(6), workers=1)
next(items)
for pid in (_resource_tracker._pid, os.getpid(), *(child.pid for child in multiprocessing.active_children())):
    os.kill(pid, signal.SIGUSR1)
print(list(items), received)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGUSR1")
@pytest.mark.slow
def test_a_signal_to_every_process_leaves_a_clean_log(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    done = subprocess.run([sys.executable, "-c", SIGNAL_TO_EVERY_PROCESS], capture_output=True, text=True, check=True)
    assert done.stdout == "[1, 2, 3, 4, 5] [1]\n"
    assert "resource_tracker" not in done.stderr and "KeyError" not in done.stderr

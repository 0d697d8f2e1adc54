"""Ports at which a test's ranks can meet."""

import os
import random
import socket
from contextlib import suppress

# A port that the system picks is free again until rank 0 has started, and another test's ranks may
# be given it meanwhile. The system picks none of these, and each pytest worker has its own share.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(20_000 + _WORKER, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))


def free_port():
    for port in random.SystemRandom().sample(_PORTS, 20):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"Found no free port from {_PORTS[0]} to {_PORTS[-1]}.")

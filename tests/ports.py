"""Ports for servers that start later, in other processes."""

import random
import socket
from itertools import islice

# Linux lends the ports from 32,768 up to connections, and one of those could take ours before its server starts.
PORTS = range(10_000, 32_768)


def is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def free_ports(count):
    return list(islice(filter(is_free, random.SystemRandom().sample(PORTS, 100)), count))

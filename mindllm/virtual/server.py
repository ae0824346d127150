"""The process that computes for all the cards of a machine, with a thread for each stream.

It is apart from the ranks so that no kernel needs the GIL of a process that is waiting for it. The first rank to make
a stream starts it, with a listening socket for its input, and it ends after the last rank.
"""

import json
import os
import socket
import struct
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mindllm.virtual import aclnn, aclop, mc2
from mindllm.virtual.card import Card, CardError
from mindllm.virtual.counting import CountingCard
from mindllm.virtual.hccl import Hccl

_FIRST_RANK_SECONDS = 60


class Server:
    def __init__(self) -> None:
        self._hccl = Hccl()
        self._lock = threading.Lock()
        self._ranks: set[socket.socket] = set()

    def serve(self, listener: socket.socket) -> None:
        listener.settimeout(_FIRST_RANK_SECONDS)
        while True:
            line = listener.accept()[0]
            _, user, _ = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user != os.geteuid():  # An abstract socket has no permissions.
                line.close()
                continue
            listener.settimeout(None)
            with self._lock:
                self._ranks.add(line)
            threading.Thread(target=self._serve_rank, args=(line,), daemon=True).start()

    def _serve_rank(self, line: socket.socket) -> None:
        """A rank hands over its card's memory, then a socket for each stream."""
        card = None
        with line, suppress(OSError):
            while descriptors := socket.recv_fds(line, 1, 1)[1]:
                if card is None:
                    card = (CountingCard if os.environ["MINDLLM_VIRTUAL_LARGEST"] else Card)(descriptors[0])
                    os.close(descriptors[0])
                    line.sendall(b"\0")
                else:
                    threading.Thread(target=self._serve_stream, args=(card, descriptors[0]), daemon=True).start()
        if card:
            card.has_ended, card.last_active = True, time.monotonic()
        with self._lock:
            self._ranks.remove(line)
            if not self._ranks:
                os._exit(0)

    def _serve_stream(self, card: Card, descriptor: int) -> None:
        np.seterr(all="ignore")  # An overflow is a result like any other.
        with socket.socket(fileno=descriptor) as stream, suppress(OSError):
            for line in stream.makefile("rb"):
                request = json.loads(line)
                try:
                    answer = self._perform(card, descriptor, request)
                except CardError as error:
                    answer = f"!{request['call']} {error}"
                except Exception as error:
                    answer = f"!{request['call']}: {type(error).__name__}: {error}"
                card.last_active = time.monotonic()
                stream.sendall(answer.encode() + b"\0")

    def _perform(self, card: Card, stream: int, request: dict[str, Any]) -> str:
        card.last_active = time.monotonic()
        if request["call"].startswith("Hccl"):
            return self._hccl.perform(card, request)
        if request["call"] in mc2.KERNELS:  # It may only be waiting for its peers, so its stream is not marked as busy.
            card.perform(request, partial(mc2.bind, self._hccl))
            return ""
        card.busy_streams.add(stream)
        try:
            card.perform(request, (aclnn if request["call"].startswith("aclnn") else aclop).bind)
        finally:
            card.busy_streams.remove(stream)
        return ""


def main() -> None:
    os.closerange(3, 1 << 16)  # the rank's files, and any locks on them
    Server().serve(socket.socket(fileno=0))

"""Carries a disaggregated pair's bytes over loopback, in place of Mooncake's library, which listens on every address.

SGLang's own code still shakes hands, and decides which bytes go where.
"""

import ctypes
import threading
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.kv_transfer_engine import KVTransferEngine


class LoopbackWire(KVTransferEngine):
    ib_device = None

    def __init__(self, hostname: str, **options: Any) -> None:
        self.hostname, self.listener, self.regions = hostname, Listener(("127.0.0.1", 0), backlog=16), dict[int, int]()
        self.session_id = "{}:{}".format(*self.listener.address)
        threading.Thread(target=self._serve, daemon=True).start()

    def register(self, ptr: int, length: int) -> None:
        self.regions[ptr] = length

    def deregister(self, ptr: int) -> None:
        del self.regions[ptr]

    def batch_register(self, ptrs: list[int], lengths: list[int]) -> None:
        self.regions.update(zip(ptrs, lengths, strict=True))

    def batch_deregister(self, ptrs: list[int]) -> int:
        for ptr in ptrs:
            self.deregister(ptr)
        return 0

    def send_probe(self, peer_session_id: str) -> int:
        return 0

    def batch_transfer_sync(
        self,
        session_id: str,
        buffers: list[int],
        peer_buffer_addresses: list[int],
        lengths: list[int],
        intent: Any = None,
    ) -> int:
        with Client(("127.0.0.1", int(session_id.rpartition(":")[2]))) as peer:
            for source, target, length in zip(buffers, peer_buffer_addresses, lengths, strict=True):
                message = ctypes.create_string_buffer(target.to_bytes(8, "little"), 8 + length)
                _copy(ctypes.addressof(message) + 8, source, length)
                peer.send_bytes(message)
            peer.send_bytes(b"")
            return 0 if peer.recv_bytes() == b"written" else -1

    def _serve(self) -> None:
        while True:
            with self.listener.accept() as peer:
                peer.send_bytes(self._receive(peer))

    def _receive(self, peer: Connection) -> bytes:
        for message in iter(peer.recv_bytes, b""):
            target, data = (
                int.from_bytes(message[:8], "little"),
                ctypes.create_string_buffer(message[8:], len(message) - 8),
            )
            if not any(start <= target <= start + size - len(data) for start, size in self.regions.items()):
                return b"outside the registered memory"
            _copy(target, ctypes.addressof(data), len(data))
        return b"written"


def _copy(target: int, source: int, length: int) -> None:
    if not torch.cuda.is_available():
        ctypes.memmove(target, source, length)
        return
    from cuda.bindings import runtime

    torch.cuda.check_error(int(runtime.cudaMemcpy(target, source, length, runtime.cudaMemcpyKind.cudaMemcpyDefault)[0]))
    torch.cuda.default_stream().synchronize()

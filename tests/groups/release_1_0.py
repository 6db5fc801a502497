"""One of two ranks, which speaks as release 1.0 does: byte for byte, with nothing of today's library.

It meets its peer at the local socket, shares memory with it, and makes the calls of the scenario `long_calls`. What it
says is fixed for as long as ranks of 1.0 may join a group. It takes its place from `RANK` and `OPDOCK_JOB_ID`.
"""

import fcntl
import mmap
import os
import signal
import socket
import struct
import time
from array import array
from pathlib import Path

RANK = int(os.environ["RANK"])
PEER = 1 - RANK

MESSAGE_START = b"opdock" + struct.pack("<Hi", 1, 0)
GREETING = b"opdock meeting" + struct.pack("<II", 1, 2)
DATA, DONE = b"\0", b"\1"

HEADER_BYTES, BLOCK_BYTES, CHUNK_BYTES, INLINE_BYTES = 4096, 1_449_984, 64 << 10, 32
# Offsets in a rank's block, and in a slot.
SLOTS, LANES = (2304, 67_968), 133_632
SIGNATURE, INLINE = 8, 32

ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL = 1, 3, 4, 5, 6
SUM = 1
PART = 70_001


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


def digest(text):
    value = 0x6C62272E07BB014262B821756295C58D
    for byte in text.encode():
        value = (value ^ byte) * (2**88 + 0x13B) % 2**128
    return f"{value:032x}"


def pack(parts):
    return b"".join(struct.pack("<I", len(part)) + part for part in parts)


def unpack(data):
    parts = []
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        parts.append(data[4:end])
        data = data[end:]
    return parts


def body_of(message):
    assert message.startswith(MESSAGE_START), message
    return message.removeprefix(MESSAGE_START)


class Rendezvous:
    def __init__(self):
        key = f"OPDOCK_JOB_ID={os.environ['OPDOCK_JOB_ID']}\0"
        address = f"\0opdock/meeting/{os.geteuid()}/{digest(key)}"
        if RANK == 0:
            self.socket, _ = listen(address).accept()
            assert self.socket.recv(len(GREETING), socket.MSG_WAITALL) == GREETING
        else:
            self.socket = socket.socket(socket.AF_UNIX)
            wait_until(lambda: self.socket.connect_ex(address) == 0)
            self.socket.sendall(GREETING)

    def receive(self):
        length = int.from_bytes(self.socket.recv(4, socket.MSG_WAITALL), "little")
        return self.socket.recv(length, socket.MSG_WAITALL)

    def round(self, kind, data=b""):
        """Gives the peer's data, which must be of the same kind."""
        own = MESSAGE_START + kind + data
        if RANK == 0:
            theirs = self.receive()
            self.socket.sendall(pack([MESSAGE_START + pack([own, theirs])]))
        else:
            self.socket.sendall(pack([own]))
            theirs, _ = unpack(body_of(self.receive()))
        assert body_of(theirs).startswith(kind), theirs
        return body_of(theirs).removeprefix(kind)

    def record(self, value):
        """A round of the shared memory's handover. Gives the peer's value."""
        version = struct.pack("=I", 1)
        theirs = self.round(DATA, (version + value).ljust(256, b"\0"))
        assert theirs[:4] == version and theirs[20:] == bytes(236), theirs
        return theirs[4:20]


def listen(address):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    return listener


def identity(namespace):
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return digest(f"{boot} {os.readlink(f'/proc/self/ns/{namespace}')} {os.geteuid()} {os.environ['OPDOCK_HOST_ID']}")


def say_hello(rendezvous):
    fields = ["2", identity("net"), os.urandom(16).hex(), "", "false", identity("pid"), ""]
    size, host, *_ = unpack(rendezvous.round(DATA, pack(field.encode() for field in fields)))
    assert [size.decode(), host.decode()] == fields[:2]


def share_memory(rendezvous):
    def address(name):
        return f"\0opdock-shm-{int.from_bytes(name, 'little'):032x}"

    name = os.urandom(16)
    listener = listen(address(name))
    peers_name = rendezvous.record(name)
    if RANK == 0:
        token = os.urandom(16)
        file = os.memfd_create("opdock")
        os.ftruncate(file, HEADER_BYTES + 2 * BLOCK_BYTES)
        stream = socket.socket(socket.AF_UNIX)
        stream.connect(address(peers_name))
        socket.send_fds(stream, [token], [file])
        rendezvous.record(token)
    else:
        token = rendezvous.record(bytes(16))
        received, [file], *_ = socket.recv_fds(listener.accept()[0], 16, 1)
        assert received == token
    memory = mmap.mmap(file, HEADER_BYTES + 2 * BLOCK_BYTES)
    fcntl.lockf(file, fcntl.LOCK_EX, 1, RANK)
    rendezvous.record(bytes(16))
    return memory


def join():
    rendezvous = Rendezvous()
    say_hello(rendezvous)
    memory = share_memory(rendezvous)
    # Shared memory is connected, and there is no engine for all ranks or for the hosts' leaders.
    for _ in range(3):
        rendezvous.round(DONE)
    # Nor is there a device's transport.
    assert rendezvous.round(DATA) == b""
    rendezvous.round(DONE)
    return Steps(memory)


class Steps:
    """It never wakes its peer, which looks again after a while in any case."""

    def __init__(self, memory):
        self.memory = memory
        self.words = memoryview(memory).cast("Q")
        self.step = 0

    def slot(self, rank):
        return HEADER_BYTES + rank * BLOCK_BYTES + SLOTS[self.step % 2]

    def lane(self, writer):
        owner = writer if self.step % 2 == 0 else 1 - writer
        return HEADER_BYTES + owner * BLOCK_BYTES + LANES + (1 - owner) * CHUNK_BYTES

    def write(self, offset, data):
        self.memory[offset : offset + len(data)] = data

    def call(self, kind, sent, expected, reduction=0, root=0):
        """Gives the peer the integers `sent`, and requires `expected` from it. One of the two may be empty."""
        count = max(len(sent), len(expected))
        signature = struct.pack("=BBHBBHQQ", kind, reduction, root, 0, 8 * sent.itemsize, 1, count, 0)
        total = count * sent.itemsize
        sent, expected = sent.tobytes(), expected.tobytes()
        for offset in range(0, total, CHUNK_BYTES):
            self.step += 1
            data = [self.slot(rank) + INLINE if total <= INLINE_BYTES else self.lane(rank) for rank in range(2)]
            chunk = slice(offset, offset + CHUNK_BYTES)
            self.write(data[RANK], sent[chunk])
            self.write(self.slot(RANK) + SIGNATURE, signature)
            self.words[self.slot(RANK) // 8] = self.step
            wait_until(lambda: self.words[self.slot(PEER) // 8] == self.step)
            for start, wanted in (self.slot(PEER) + SIGNATURE, signature), (data[PEER], expected[chunk]):
                assert self.memory[start : start + len(wanted)] == wanted, f"collective {kind}, from byte {offset}"


def main():
    signal.alarm(120)
    steps = join()
    own, theirs = (array("i", range(rank, 4 * PART, 2)) for rank in (RANK, PEER))
    nothing = array("i")
    steps.call(ALL_REDUCE, own, theirs, SUM)
    steps.call(ALL_GATHER, own[:PART], theirs[:PART])
    for kind, reduction in (REDUCE_SCATTER, SUM), (ALL_TO_ALL, 0):
        steps.call(kind, own[PEER * PART :][:PART], theirs[RANK * PART :][:PART], reduction)
    for root in range(2):
        steps.call(BROADCAST, own if root == RANK else nothing, nothing if root == RANK else theirs, root=root)
    steps.call(ALL_REDUCE, array("q", [1]), array("q", [1]), SUM)
    print("all calls matched")


main()

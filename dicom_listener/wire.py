"""The acceptor's side of the DICOM upper layer (PS3.8 9.3), with C-STORE and C-ECHO (PS3.7 9.3).

pynetdicom's acceptor polls, gathers a whole object in memory whatever its size, and shakes hands for
TLS in its accept loop. This one blocks on its own socket, and hands on an object piece by piece.
"""

import socket
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

IMPLEMENTATION_UID = "2.25.274284407339380916207923006672297933801"
MAX_PDU_BYTES = 1 << 20
C_STORE, C_ECHO = 0x0001, 0x0030
ACCEPTED, CLASS_NOT_SUPPORTED, SYNTAX_NOT_SUPPORTED = 0, 3, 4
UNKNOWN_CALLER, TOO_BUSY = b"\x01\x01\x03", b"\x02\x03\x02"  # result, source and reason

_REQUEST, _ACCEPT, _REJECT, _DATA, _RELEASE, _RELEASED, _ABORT = range(1, 8)
_APPLICATION_CONTEXT = b"1.2.840.10008.3.1.1.1"
_MAX_COMMAND_BYTES = 1 << 16
_PRINTABLE = bytes(code if 32 <= code < 127 else ord("?") for code in range(256))
_NO_DATA_SET = b"\x01\x01"


class LinkError(Exception):
    """The association cannot go on."""


class PeerGoneError(LinkError):
    """The peer aborted, hung up or fell silent."""


@dataclass(frozen=True)
class Request:
    calling_ae_title: str
    contexts: dict[int, tuple[str, list[str]]]
    """The SOP class and the transfer syntaxes of each proposal."""
    fixed_part: bytes


@dataclass(frozen=True)
class Command:
    context: int
    field: int
    message_id: bytes
    sop_class: str
    sop_uid: str
    has_data: bool


def _text(value: bytes) -> str:
    """Return a UID or an AE title, fit for a log."""
    return value[:128].strip(b" \0").translate(_PRINTABLE).decode()


def _padded(text: str, padding: bytes = b"\0") -> bytes:
    value = text.encode("ascii", "replace")
    return value + padding * (len(value) % 2)


def _parts(data: bytes, layout: str) -> Iterator[tuple[int, bytes]]:
    """Split items or elements. `layout` unpacks the type and the length before each."""
    at, head = 0, struct.calcsize(layout)
    while at < len(data):
        kind, length = struct.unpack(layout, data[at : at + head].ljust(head, b"\xff"))
        at += head + length
        if at > len(data):
            raise LinkError("a message is malformed")
        yield kind, data[at - length : at]


def _item(kind: int, value: bytes) -> bytes:
    return struct.pack(">BxH", kind, len(value)) + value


def file_start(sop_class: str, sop_uid: str, syntax: str) -> bytes:
    """Return the preamble and the meta information that make a data set a file (PS3.10 section 7.1)."""
    uids = {0x02: sop_class, 0x03: sop_uid, 0x10: syntax, 0x12: IMPLEMENTATION_UID}
    meta = struct.pack("<HH2sxxI2s", 2, 1, b"OB", 2, b"\0\1")
    meta += b"".join(
        struct.pack("<HH2sH", 2, tag, b"UI", len(_padded(v))) + _padded(v) for tag, v in uids.items()
    )
    return bytes(128) + b"DICM" + struct.pack("<HH2sHI", 2, 0, b"UL", 4, len(meta)) + meta


class Link:
    """One connection. Whatever goes wrong with it is a `LinkError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unread = 0
        """How much of the current P-DATA PDU is still to come."""

    def _read(self, size: int, deadline: float | None = None) -> bytes:
        parts = []
        try:
            while size:
                if deadline is not None:
                    self._socket.settimeout(max(deadline - time.monotonic(), 1e-6))
                if hasattr(
                    socket, "TCP_QUICKACK"
                ):  # or a sender with Nagle's algorithm stalls 40 ms an object
                    self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                if not (part := self._socket.recv(size)):
                    raise PeerGoneError("the sender hung up")
                parts.append(part)
                size -= len(part)
        except OSError as error:
            raise PeerGoneError(f"the connection failed: {error.strerror or error}") from error
        return b"".join(parts)

    def _write(self, kind: int, body: bytes) -> None:
        try:
            self._socket.sendall(struct.pack(">BxI", kind, len(body)) + body)
        except OSError as error:
            raise PeerGoneError(f"the connection failed: {error.strerror or error}") from error

    def read_request(self, seconds: float) -> Request:
        deadline = time.monotonic() + seconds
        kind, length = struct.unpack(">BxI", self._read(6, deadline))
        if kind != _REQUEST or not 68 <= length <= MAX_PDU_BYTES:
            raise LinkError(
                "it speaks TLS, and this listener does not" if kind == 0x16 else "it does not speak DICOM"
            )
        body, contexts = self._read(length, deadline), {}
        for kind, value in _parts(body[68:], ">BxH"):
            if kind == 0x20 and value:
                parts = [(kind, _text(name)) for kind, name in _parts(value[4:], ">BxH")]
                contexts[value[0]] = dict(parts).get(0x30, ""), [name for kind, name in parts if kind == 0x40]
        return Request(_text(body[20:36]), contexts, body[:68])

    def accept(
        self, request: Request, answers: Mapping[int, tuple[int, str]], silence_seconds: float
    ) -> None:
        """`answers` holds the result and the transfer syntax for each context."""
        contexts = b"".join(
            _item(0x21, bytes([number, 0, result, 0]) + _item(0x40, syntax.encode()))
            for number, (result, syntax) in answers.items()
        )
        user = _item(0x51, struct.pack(">I", MAX_PDU_BYTES)) + _item(0x52, IMPLEMENTATION_UID.encode())
        items = _item(0x10, _APPLICATION_CONTEXT) + contexts + _item(0x50, user + _item(0x55, b"COUCHSIDE"))
        self._socket.settimeout(silence_seconds)
        self._write(_ACCEPT, b"\0\1" + request.fixed_part[2:] + items)

    def reject(self, why: bytes) -> None:
        self._write(_REJECT, b"\0" + why)

    def confirm_release(self) -> None:
        self._write(_RELEASED, bytes(4))

    def abort(self) -> None:
        self._write(_ABORT, b"\0\0\2\0")

    def _next_fragment(self) -> tuple[int, int, int] | None:
        """Return the next fragment's context, flags and size, or None if the peer asks for release."""
        while not self._unread:
            kind, self._unread = struct.unpack(">BxI", self._read(6))
            if kind == _RELEASE:
                self._read(4)
                return None
            if kind == _ABORT:
                raise PeerGoneError("the sender aborted")
            if kind != _DATA:
                raise LinkError("a message is malformed")
        length, context, flags = struct.unpack(">IBB", self._read(6))
        self._unread -= length + 4
        if length < 2 or self._unread < 0:
            raise LinkError("a message is malformed")
        return context, flags, length - 2

    def read_command(self) -> Command | None:
        """Return the next request, or None if the peer asks for release."""
        data = b""
        while fragment := self._next_fragment():
            context, flags, size = fragment
            if not flags & 1 or len(data) + size > _MAX_COMMAND_BYTES:
                raise LinkError("a message is malformed")
            data += self._read(size)
            if flags & 2:
                values = dict(_parts(data, "<xxHI"))
                return Command(
                    context,
                    int.from_bytes(values.get(0x0100, b"")[:2], "little"),
                    values.get(0x0110, b"").ljust(2, b"\0")[:2],
                    _text(values.get(0x0002, b"")),
                    _text(values.get(0x1000, b"")),
                    values.get(0x0800, _NO_DATA_SET) != _NO_DATA_SET,
                )
        if data:
            raise LinkError("the sender asked for release within a message")
        return None

    def read_data(self, command: Command) -> Iterator[bytes]:
        """Yield the command's data set, in pieces of bounded size."""
        last = not command.has_data
        while not last:
            fragment = self._next_fragment()
            if fragment is None or fragment[0] != command.context or fragment[1] & 1:
                raise LinkError("an object was interrupted by another message")
            _, flags, size = fragment
            for at in range(0, size, MAX_PDU_BYTES):
                yield self._read(min(size - at, MAX_PDU_BYTES))
            last = bool(flags & 2)

    def respond(self, command: Command, status: int, comment: str = "") -> None:
        values = {
            0x0002: _padded(command.sop_class),
            0x0100: struct.pack("<H", command.field | 0x8000),
            0x0120: command.message_id,
            0x0800: _NO_DATA_SET,
            0x0900: struct.pack("<H", status),
            0x0902: _padded(comment[:64].replace("\\", "/"), b" "),
            0x1000: _padded(command.sop_uid),
        }
        body = _elements((tag, value) for tag, value in values.items() if value)
        body = _elements([(0, struct.pack("<I", len(body)))]) + body
        self._write(_DATA, struct.pack(">IBB", len(body) + 2, command.context, 3) + body)


def _elements(values: Iterable[tuple[int, bytes]]) -> bytes:
    return b"".join(struct.pack("<xxHI", tag, len(value)) + value for tag, value in values)

"""The storage provider (PS3.4 Annex B). It answers Success only once an object is on disk."""

import ipaddress
import logging
import socket
import socketserver
import ssl
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

from pydicom.config import IGNORE
from pydicom.uid import UID
from sqlalchemy.exc import SQLAlchemyError

from couchside.dicom.framing import MAX_OBJECT_BYTES
from couchside.errors import InputError
from couchside.settings import Settings
from db.arrivals import record_refusal
from db.database import Database
from db.heartbeats import PAUSE_SECONDS, Service, announce, attempt
from dicom_listener import wire
from dicom_listener.contexts import USED_CLASSES, VERIFICATION, answer
from dicom_listener.inbox import Inbox
from dicom_listener.intake import due_patients, look_again_at_unclaimed, look_at_due_patients
from dicom_listener.transfer import SUCCESS, Transfer, recover

log = logging.getLogger(__name__)

MAX_ASSOCIATIONS = 64  # from one address; strangers count as one
UNKNOWN_OPERATION = 0x0211
_GREETING_SECONDS = 10  # for the TLS handshake, and again for the association request
_SILENCE_SECONDS = 300
_DRAIN_SECONDS, _DRAIN_IDLE_SECONDS = 25, 10
_POLL_SECONDS = 0.03
_PATIENTS_AT_ONCE = 10


class Listener(socketserver.ThreadingTCPServer):
    """Each connection has a thread from its first byte, so a slow one holds up no other."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings, self.database = settings, database
        self.connections: Counter[str] = Counter()
        self._counting, self._heard_at = threading.Lock(), 0.0
        self._tls = settings.tls.context(server=True) if settings.tls and settings.tls.incoming else None
        self.address_family = socket.AF_INET6 if ":" in settings.dicom_host else socket.AF_INET
        try:
            super().__init__((settings.dicom_host, settings.dicom_port), socketserver.BaseRequestHandler)
        except OSError as error:
            where = f"{settings.dicom_host}:{settings.dicom_port}"
            raise InputError(f"cannot listen for DICOM on {where}: {error.strerror}") from error
        self.inbox = Inbox(database, settings.idle_seconds)

    def __enter__(self) -> "Listener":
        recover(self.inbox)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """Take no new association, and let a scan in transit arrive."""
        self.shutdown()
        self.server_close()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self.connections.total() and time.monotonic() < min(
            deadline, self._heard_at + _DRAIN_IDLE_SECONDS
        ):
            time.sleep(_POLL_SECONDS)
        self.inbox.close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        ip = ipaddress.ip_address(client_address[0].split("%")[0])
        address = str(getattr(ip, "ipv4_mapped", None) or ip)
        with self._counted(address) as count, ExitStack() as stack:
            if count > 2 * MAX_ASSOCIATIONS:
                return
            try:
                link = wire.Link(stack.enter_context(self._secured(request)))
                greeting = link.read_request(_GREETING_SECONDS)
            except ssl.SSLError as error:
                if not isinstance(error, ssl.SSLEOFError):
                    self._refuse(address, f"the TLS handshake failed: {error.reason}")
            except (OSError, wire.PeerGoneError):
                pass  # a port check, most likely
            except wire.LinkError as error:
                self._refuse(address, str(error))
            else:
                with suppress(wire.PeerGoneError):
                    self._negotiate(link, greeting, address, count)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("an association from %s failed", client_address[0])

    @contextmanager
    def _counted(self, address: str) -> Iterator[int]:
        key = address if any(each.endswith(f"@{address}") for each in self.settings.allowed_senders) else ""
        with self._counting:
            count = self.connections[key] = self.connections[key] + 1
        try:
            yield count
        finally:
            with self._counting:
                self.connections[key] -= 1

    def _secured(self, connection: socket.socket) -> socket.socket:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_GREETING_SECONDS)
        return self._tls.wrap_socket(connection, server_side=True) if self._tls else connection

    def _refuse(self, sender: str, cause: str) -> None:
        with suppress(OSError, SQLAlchemyError):  # it is in the log
            record_refusal(self.database, sender, cause)

    def _negotiate(self, link: wire.Link, request: wire.Request, address: str, count: int) -> None:
        sender = f"{request.calling_ae_title}@{address}"
        if self.settings.allowed_senders and sender not in self.settings.allowed_senders:
            self._refuse(sender, "the sender is not in allowed_senders")
            return link.reject(wire.UNKNOWN_CALLER)
        if count > MAX_ASSOCIATIONS:
            self._refuse(sender, f"it has over {MAX_ASSOCIATIONS} associations at once")
            return link.reject(wire.TOO_BUSY)
        answers = {number: answer(*proposal) for number, proposal in request.contexts.items()}
        accepted = {
            n: (request.contexts[n][0], syntax) for n, (result, syntax) in answers.items() if not result
        }
        proposed, taken = (
            {sop_class for sop_class, _ in each.values()} for each in (request.contexts, accepted)
        )
        for sop_class in sorted(proposed.intersection(USED_CLASSES) - taken):
            self._refuse(
                sender, f"it offers {UID(sop_class, IGNORE).name} in no transfer syntax that we read"
            )
        if not taken and proposed.isdisjoint(USED_CLASSES):
            self._refuse(sender, "it asks for no service that we offer")
        link.accept(request, answers, _SILENCE_SECONDS)
        self._serve(link, accepted, Transfer(self.inbox, request.calling_ae_title))

    def _serve(self, link: wire.Link, accepted: dict[int, tuple[str, str]], transfer: Transfer) -> None:
        clean, self._heard_at = False, time.monotonic()
        try:
            while command := link.read_command():
                self._carry_out(link, command, accepted.get(command.context), transfer)
                self._heard_at = time.monotonic()
            clean = True
        except wire.PeerGoneError:
            raise
        except wire.LinkError as error:
            self._refuse(transfer.sender, str(error))
            link.abort()
        finally:
            transfer.end(clean, self.settings.settle_seconds)
        if clean:
            link.confirm_release()

    def _carry_out(
        self, link: wire.Link, command: wire.Command, context: tuple[str, str] | None, transfer: Transfer
    ) -> None:
        if context is None:
            raise wire.LinkError("it used a presentation context that was not accepted")
        (sop_class, syntax), data = context, link.read_data(command)
        status, cause = SUCCESS, ""
        if command.field != (wire.C_ECHO if sop_class == VERIFICATION else wire.C_STORE):
            status, cause = UNKNOWN_OPERATION, "it asked for an operation other than C-STORE or C-ECHO"
            self._refuse(transfer.sender, cause)
        elif command.field == wire.C_STORE:
            start = wire.file_start(sop_class, command.sop_uid, syntax)
            status, cause, _ = transfer.store(chain([start], data), command.sop_class or sop_class)
        # Hear a refused object out, within reason, so that the sender can go on to its next.
        skipped = 0
        for chunk in data:
            if (skipped := skipped + len(chunk)) > MAX_OBJECT_BYTES:
                link.respond(command, status, cause)
                raise wire.LinkError("it went on sending an object that was refused")
        link.respond(command, status, cause)


def listen(settings: Settings, stop: threading.Event) -> None:
    """Run until stopped."""
    database = Database(settings)
    with Listener(settings, database) as listener:

        def intake() -> None:
            # No series may be judged whole while a slice of it waits in the inbox.
            if listener.inbox.is_ripe() or due_patients(database, 1):
                listener.inbox.file_away()
                look_at_due_patients(database, settings, _PATIENTS_AT_ONCE)

        look_again_at_unclaimed(database)
        leave = announce(database, Service.LISTENER)
        while not stop.is_set():
            listener.inbox.news.clear()
            if not attempt(intake):
                stop.wait(PAUSE_SECONDS)
            listener.inbox.news.wait(_POLL_SECONDS)
        leave()

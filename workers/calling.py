"""Open an association with a destination or an archive."""

import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from couchside.settings import Address

_SILENCE_SECONDS = 60


class PeerError(Exception):
    """The other side did not do what we asked, this time."""


class NoAnswerError(PeerError):
    """It may have done it, and has not said so."""


def _send_at_once(event: Any) -> None:
    """Turn off Nagle's algorithm, which stalls each object for 40 ms."""
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _limit_waiting(event: Any) -> None:
    """pynetdicom would wait for ever on a peer that stops reading, or stops within a PDU."""
    event.assoc.dul.socket.socket.settimeout(_SILENCE_SECONDS)


def _keep_answers(event: Any) -> None:
    """On a busy machine, pynetdicom's own thread can take the answer that we wait for, and drop it.

    It alone polls, and only for requests, which a peer that we called does not make unasked.
    """
    take = event.assoc.dimse.get_msg
    event.assoc.dimse.get_msg = lambda block=False: take(block) if block else (None, None)


HANDLERS: list[Any] = [(evt.EVT_CONN_OPEN, each) for each in (_send_at_once, _limit_waiting, _keep_answers)]
"""For an association that we ask for."""


def _watch_handshakes(tls: ssl.SSLContext) -> list[str]:
    """Return a list that collects why handshakes fail, which pynetdicom only logs."""
    causes: list[str] = []

    class Watched(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            try:
                super().do_handshake(block)
            except OSError as error:
                causes.append(
                    getattr(error, "verify_message", None) or getattr(error, "reason", None) or "no answer"
                )
                raise

    tls.sslsocket_class = Watched
    return causes


@contextmanager
def associate(
    calling_ae_title: str,
    peer: Address,
    what: str,
    contexts: Sequence[PresentationContext],
    tls: ssl.SSLContext | None,
    roles: Sequence[Any] = (),
) -> Iterator[Association]:
    """`what` names the peer in errors."""
    entity = AE(calling_ae_title)
    entity.connection_timeout, entity.acse_timeout = 5, 15
    entity.dimse_timeout = entity.network_timeout = _SILENCE_SECONDS
    causes = _watch_handshakes(tls) if tls else []
    try:
        association = entity.associate(
            peer.host,
            peer.port,
            list(contexts),
            peer.ae_title,
            max_pdu=1 << 20,
            ext_neg=list(roles),
            tls_args=(tls, peer.host) if tls else None,
            evt_handlers=list(HANDLERS),
        )
    except OSError as error:
        raise PeerError(f"the {what} cannot be reached: {error.strerror}") from error
    if not association.is_established:
        if causes:
            raise PeerError(f"the TLS handshake with the {what} failed: {causes[0]}")
        if association.is_rejected or association.rejected_contexts:
            raise PeerError(f"the {what} refused the association or the SOP class")
        raise PeerError(f"the {what} cannot be reached{', or does not trust our certificate' * bool(tls)}")
    try:
        yield association
    except BaseException:
        association.abort()
        raise
    association.release()

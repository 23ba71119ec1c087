"""The wire: who gets in, what is negotiated, TLS, limits, and bytes that are not DICOM."""

import os
import random
import socket
import ssl
import struct
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
from pydicom import uid
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt
from sqlalchemy import select

from cli import archive
from couchside.dicom.frames import TRANSFER_SYNTAXES
from couchside.dicom.framing import MAX_OBJECT_BYTES
from couchside.settings import Address, Settings
from couchside.simulation.course import save_files
from db.models import Instance, Refusal
from dicom_listener import contexts, server, transfer
from tests.clinic import Clinic
from tests.helpers import (
    dataset_of,
    edited,
    identity,
    only_on_sqlite,
    program,
    stated,
    tiny_plan,
    tiny_series,
    wait_for,
)
from workers.calling import HANDLERS, PeerError, associate
from workers.export import send

SLICES = tiny_series()


@contextmanager
def clinic_with(settings, database, **changes):
    with Clinic(Settings(**settings.model_dump() | changes), database) as clinic:
        yield clinic


def address_of(clinic):
    return Address("COUCHSIDE", "127.0.0.1", clinic.settings.dicom_port)


def connect(clinic):
    return socket.create_connection(address_of(clinic)[1:], 20)


def storescu(clinic, folder, *options):
    command = [program("storescu"), *options, "+sd", *map(str, address_of(clinic)[1:]), folder]
    return subprocess.Popen(command, env=os.environ | {"TCP_NODELAY": "1"}, stderr=subprocess.DEVNULL)


def conversation(clinic, files, sop_class=uid.CTImageStorage):
    """Send files with pynetdicom, and return its PDUs: request, each command and data set, release."""
    entity, sent = AE("SCANNER"), []
    entity.add_requested_context(sop_class, uid.ImplicitVRLittleEndian)
    handlers = [(evt.EVT_DATA_SENT, lambda event: sent.append(event.data)), *HANDLERS]
    link = entity.associate(*address_of(clinic)[1:], evt_handlers=handlers)
    assert not any(link.send_c_store(dataset_of(data)).Status for data in files)
    link.release()
    return sent


def replay(clinic, pdus):
    """Return all that the listener answers, once it has hung up."""
    answer = b""
    with connect(clinic) as link, suppress(ConnectionError):
        for pdu in pdus:
            link.sendall(pdu)
        with suppress(OSError):
            link.shutdown(socket.SHUT_WR)
        while part := link.recv(1 << 16):
            answer += part
    wait_for(lambda: not clinic.server.connections.total(), 20)
    return answer


def fragment(data, last):
    return struct.pack(">BxIIBB", 4, len(data) + 6, len(data) + 2, 1, 2 * last) + data


def status_element(status):
    return struct.pack("<HHIH", 0, 0x0900, 2, status)


@only_on_sqlite
def test_the_conformance_statement_says_what_is_negotiated(clinic):
    def negotiated(proposals):
        proposed = [build_context(*proposal) for proposal in [*proposals, (contexts.VERIFICATION,)]]
        with associate("SCANNER", address_of(clinic), "listener", proposed, None) as link:
            return [(c.abstract_syntax, c.transfer_syntax[0]) for c in link.accepted_contexts[:-1]]

    classes, syntaxes = stated("Classes that we use"), stated("Transfer syntaxes that we read")
    assert classes == list(contexts.USED_CLASSES) and syntaxes == list(TRANSFER_SYNTAXES)
    for sop_class in classes:
        accepted = negotiated([(sop_class, syntax) for syntax in uid.AllTransferSyntaxes])
        assert {syntax for _, syntax in accepted} == set(syntaxes)
    preferred = negotiated([(classes[0], syntaxes[at:][::-1]) for at in range(len(syntaxes))])
    assert [syntax for _, syntax in preferred] == syntaxes

    others = [c.abstract_syntax for c in AllStoragePresentationContexts if c.abstract_syntax not in classes]
    lossy = [(sop_class, uid.JPEGBaseline8Bit) for sop_class in [*others, "1.2.246.352.70.1.70"]]
    assert negotiated(lossy[:100]) + negotiated(lossy[100:]) == lossy
    assert negotiated([(archive.FIND,), ("1.2.840.10008.1.20.1",), ("1.2.840.10008.5.1.4.31",)]) == []

    assert stated("Query and retrieve") == [archive.FIND, archive.MOVE, archive.GET]
    statuses = {int(code, 16) for code in stated("Statuses of the listener", r"`(\w{4})`")}
    assert statuses == {
        *(transfer.SUCCESS, transfer.OUT_OF_RESOURCES, transfer.CLASS_MISMATCH, transfer.CANNOT_UNDERSTAND),
        server.UNKNOWN_OPERATION,
    }
    limits = stated("Statuses of the listener", r"(?:The object is over )?(\d+)(?: MiB,|;) [^|]*")
    assert limits == [str(MAX_OBJECT_BYTES >> 20), str(server.MAX_ASSOCIATIONS)]


@only_on_sqlite
def test_a_ct_in_a_syntax_that_we_cannot_read_is_refused_visibly(clinic):
    lossy = [build_context(uid.CTImageStorage, uid.JPEGBaseline8Bit)]
    with (
        pytest.raises(PeerError, match="refused"),
        associate("PACS", address_of(clinic), "listener", lossy, None),
    ):
        pass
    assert "it offers CT Image Storage in no transfer syntax that we read" in clinic.problems


@only_on_sqlite
def test_an_export_with_objects_that_we_do_not_use_goes_through(clinic):
    classes = [uid.RTDoseStorage, uid.RTImageStorage, uid.RTBeamsTreatmentRecordStorage, uid.RawDataStorage]
    extras = [edited(SLICES[0], SOPClassUID=each) for each in [*classes, "1.2.246.352.70.1.70"]]
    assert send(extras + tiny_plan() + SLICES, "TPS", address_of(clinic)) is None
    clinic.settle()
    assert clinic.states == ["queued"] and not clinic.problems
    assert len(list(clinic.settings.data.glob("patient-*/*"))) == 26


def test_a_sender_needs_both_its_title_and_its_address(settings, database):
    with clinic_with(settings, database, allowed_senders=["LINAC@127.0.0.1", "TPS@127.0.0.2"]) as clinic:
        for title in ("STRANGER", "STRANGER", "TPS"):
            with clinic.association(title) as link:
                assert link.is_rejected and link.acceptor.primitive.diagnostic == 3
        assert clinic.send(SLICES[:1], sender="LINAC") == [0]
        assert clinic.problems.count("not in allowed_senders") == 2 and "(2 times)" in clinic.problems


@only_on_sqlite
def test_one_association_too_many_is_told_to_try_later(clinic):
    with ExitStack() as stack:
        for _ in range(server.MAX_ASSOCIATIONS):
            stack.enter_context(connect(clinic))
        wait_for(lambda: clinic.server.connections.total() == server.MAX_ASSOCIATIONS, 5)
        link = AE().associate(*address_of(clinic)[1:], [build_context(contexts.VERIFICATION)])
        assert link.is_rejected and link.acceptor.primitive.result == 2
    assert clinic.send(SLICES[:1]) == [0] and "associations at once" in clinic.problems


@only_on_sqlite
def test_tls_needs_a_trusted_client_and_a_stalled_handshake_blocks_no_one(
    settings, database, certificates, tmp_path, monkeypatch
):
    monkeypatch.setattr(server, "_GREETING_SECONDS", 300)
    with (
        clinic_with(settings, database, tls=identity(certificates, "us")) as clinic,
        connect(clinic) as stalled,
    ):
        stalled.sendall(b"\x16\x03\x01")
        tls = (
            "+tls",
            certificates / "peer.key",
            certificates / "peer.crt",
            "-pw",
            "+cf",
            certificates / "ca.crt",
        )
        assert storescu(clinic, save_files(SLICES, tmp_path / "in"), *tls).wait(30) == 0
        anonymous = ssl.create_default_context(cafile=certificates / "ca.crt")
        for context in (None, anonymous, identity(certificates, "stranger").context(server=False)):
            with pytest.raises(PeerError):
                send(tiny_plan(), "TPS", address_of(clinic), context)
        clinic.settle()
        wait_for(lambda: clinic.problems.count("TLS handshake failed") == 3, 5)
        assert "No plan has been received" in clinic.cases[0][1]


@only_on_sqlite
def test_we_call_only_a_trusted_server_under_its_own_name(settings, database, certificates):
    with clinic_with(settings, database, tls=identity(certificates, "us")) as clinic:
        for trusted, host, cause in (
            ("stranger", "127.0.0.1", "certificate"),
            ("ca", "localhost", "mismatch"),
        ):
            context = identity(certificates, "peer", trusted).context(server=False)
            with pytest.raises(PeerError, match=f"TLS handshake with the destination failed: .*{cause}"):
                send(SLICES[:1], "US", address_of(clinic)._replace(host=host), context)
        clinic.look()
        assert not list(clinic.settings.data.glob("patient-*"))


@only_on_sqlite
def test_a_silent_connection_is_dropped(clinic, monkeypatch):
    monkeypatch.setattr(server, "_GREETING_SECONDS", 0.1)
    with connect(clinic) as link:
        link.sendall(b"\x01\0\0")
        assert link.recv(1) == b""


@only_on_sqlite
def test_an_object_over_the_limit_is_refused_as_it_arrives_and_the_next_is_taken(clinic, monkeypatch):
    request, command, data, *rest = conversation(clinic, SLICES[:2])
    monkeypatch.setattr("dicom_listener.inbox.MAX_OBJECT_BYTES", 16 << 20)  # spares the disk
    filler = [fragment(bytes(1 << 20), False)] * 64
    tracemalloc.start()
    answer = replay(
        clinic, [request, command, fragment(data[12:], False), *filler, fragment(b"", True), *rest]
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert answer.index(status_element(0xA700)) < answer.index(status_element(0)) and peak < 8 << 20
    clinic.settle()
    assert "over the limit" in clinic.problems and not list(clinic.server.inbox.folder.iterdir())

    monkeypatch.setattr(server, "MAX_OBJECT_BYTES", 16 << 20)
    replay(clinic, [request, command, *filler])
    assert "went on sending" in clinic.problems


@only_on_sqlite
def test_an_object_of_another_class_than_announced_is_refused(clinic):
    request, command, data, release = conversation(clinic, SLICES[:1])
    other = data.replace(uid.CTImageStorage.encode(), uid.MRImageStorage.encode())
    assert status_element(0xA900) in replay(clinic, [request, command, other, release])


@only_on_sqlite
def test_a_last_slice_that_is_cut_off_on_its_own_association_holds_the_series(clinic):
    request, command, _, _ = conversation(clinic, SLICES[:1])
    clinic.bring(tiny_plan() + SLICES[:-1])
    data_set = SLICES[-1][SLICES[-1].index(b"\x08\0\x08\0") :]
    replay(clinic, [request, command, fragment(data_set[:-100], False)])
    clinic.settle()
    assert clinic.states == ["superseded", "waiting_for_scan"] and "broke off within" in clinic.problems


@only_on_sqlite
def test_damaged_conversations_neither_crash_nor_hang_the_listener(clinic, tmp_path, caplog):
    rng = random.Random(0)
    samples = [
        conversation(clinic, SLICES[:2]),
        conversation(clinic, tiny_plan()[-1:], uid.RTStructureSetStorage),
    ]
    for _ in range(150):
        pdus = [bytearray(pdu) for pdu in rng.choice(samples)]
        for pdu in rng.choices(pdus, k=rng.randint(1, 3)):
            at = rng.randrange(min(len(pdu), rng.choice([12, 200, 2000])))
            pdu[at : at + rng.choice([1, 1, 1, 4])] = rng.choice([rng.randbytes(1), b"\xff", b"\0", b"../\0"])
        if rng.random() < 0.2:
            pdus.insert(rng.randrange(len(pdus)), rng.choice(pdus))
        replay(clinic, pdus)
    assert clinic.send(tiny_plan("P2") + tiny_series(patient_id="P2")) == [0] * 21
    assert "queued" in clinic.states and not [
        record for record in caplog.records if record.levelname == "ERROR"
    ]
    with clinic.database.read() as session:
        assert len(set(session.scalars(select(Refusal.cause)))) > 5
    assert list(tmp_path.iterdir()) == [clinic.settings.data]


def test_ten_senders_at_once_lose_nothing(clinic, tmp_path):
    scans = [tiny_series(patient_id=f"P{number % 4}", slices=12) for number in range(10)]
    folders = [save_files(scan, tmp_path / str(number)) for number, scan in enumerate(scans)]
    senders = [storescu(clinic, folder, "-aet", f"LINAC{folder.name}") for folder in folders]
    wait_for(lambda: clinic.look() or all(sender.poll() is not None for sender in senders))
    assert [sender.returncode for sender in senders] == [0] * 10
    clinic.settle()
    with clinic.database.read() as session:
        stored = [
            dataset_of(clinic.database.files.get(file)) for file in session.scalars(select(Instance.file))
        ]
    sent = [dataset_of(data) for scan in scans for data in scan]
    assert sorted(stored, key=lambda d: d.SOPInstanceUID) == sorted(sent, key=lambda d: d.SOPInstanceUID)
    assert clinic.states == ["waiting_for_plan"] * 10 and not clinic.problems


@only_on_sqlite
@pytest.mark.parametrize(
    ("convert", "propose"),
    [("dcmcjpeg", "-xs"), ("dcmcjpls", "-xt"), ("dcmcrle", "-xr"), ("dcmconv +td", "-xd")],
)
def test_compressed_slices_from_dcmtk_are_stored_as_they_came(clinic, tmp_path, convert, propose):
    name, *options = convert.split()
    path = save_files(SLICES[:1], tmp_path / "in") / "0000.dcm"
    subprocess.run([program(name), *options, path, path], check=True)
    assert storescu(clinic, path.parent, propose).wait(30) == 0
    clinic.settle()
    with clinic.database.read() as session:
        stored = dataset_of(clinic.database.files.get(session.scalars(select(Instance.file)).one()))
    sent = dataset_of(path.read_bytes())
    assert stored == sent and stored.file_meta.TransferSyntaxUID == sent.file_meta.TransferSyntaxUID


def test_a_destination_that_stalls_within_its_answer_is_given_up_on(monkeypatch):
    monkeypatch.setattr("workers.calling._SILENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as port, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send, SLICES[:1], "US", Address("TPS", *port.getsockname()))
        with port.accept()[0] as link:
            link.sendall(b"\x02\0\0")
            assert isinstance(sending.exception(10), PeerError)

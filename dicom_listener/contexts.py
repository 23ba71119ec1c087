"""Which SOP classes and transfer syntaxes the listener takes. docs/conformance.md states the same."""

from collections.abc import Sequence

from pydicom import uid
from pydicom.config import IGNORE

from couchside.dicom.frames import TRANSFER_SYNTAXES
from dicom_listener.transfer import CT_CLASSES
from dicom_listener.wire import ACCEPTED, CLASS_NOT_SUPPORTED, SYNTAX_NOT_SUPPORTED

VERIFICATION = "1.2.840.10008.1.1"
USED_CLASSES = (
    *CT_CLASSES,
    uid.RTStructureSetStorage,
    uid.RTPlanStorage,
    uid.RTIonPlanStorage,
    uid.SpatialRegistrationStorage,
)


def _may_be_storage(sop_class: str) -> bool:
    """A class that we have never heard of is a vendor's own, or newer than our dictionary."""
    name = uid.UID(sop_class, IGNORE).name
    return bool(sop_class) and (name == sop_class or ("Storage" in name and "Commitment" not in name))


def answer(sop_class: str, proposed: Sequence[str]) -> tuple[int, str]:
    """Return the result for a proposed presentation context, and its transfer syntax.

    An object that we only store may also be lossy: refusing it would end the sender's whole job.
    """
    if sop_class != VERIFICATION and not _may_be_storage(sop_class):
        return CLASS_NOT_SUPPORTED, uid.ImplicitVRLittleEndian
    syntaxes = [syntax for syntax in TRANSFER_SYNTAXES if syntax in proposed]
    if sop_class not in USED_CLASSES:
        syntaxes += [syntax for syntax in uid.AllTransferSyntaxes if syntax in proposed]
    return (ACCEPTED, syntaxes[0]) if syntaxes else (SYNTAX_NOT_SUPPORTED, uid.ImplicitVRLittleEndian)

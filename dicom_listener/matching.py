"""Choose the plan for a CBCT, or say why none can be chosen. The newest is never assumed."""

from collections.abc import Sequence

from couchside.dicom.objects import Header, Kind
from couchside.errors import InputError


def choose_plan(cbct: Header, candidates: Sequence[Header], others: Sequence[Header]) -> Header:
    """Return the planning structure set. `others` are the patient's treatment plans and registrations.

    The evidence, in order: the scan's plan reference, a registration, a shared frame of reference,
    and there being only one.
    """
    if not cbct.identity.patient_id:
        raise InputError("The CBCT has no patient ID, so no plan can be matched to it.")
    issuer = cbct.identity.issuer
    left = [header for header in candidates if not issuer or header.identity.issuer in ("", issuer)]
    if cbct.refers_to:
        plans = [h for h in others if h.kind is Kind.TREATMENT_PLAN and h.sop_uid in cbct.refers_to]
        if len({plan.sop_uid for plan in plans}) < len(cbct.refers_to):
            raise InputError("The CBCT refers to a treatment plan (RTPLAN) that has not been received.")
        wanted = {uid for plan in plans for uid in plan.refers_to}
        left = [header for header in left if header.sop_uid in wanted]
        if len({header.sop_uid for header in left}) < max(len(wanted), 1):
            raise InputError(
                "The CBCT's treatment plan refers to a structure set that has not been received."
            )
    if not left:
        raise InputError(
            "No plan has been received for this patient: send the planning CT and its structure set."
        )

    links = [h.refers_to for h in others if h.kind is Kind.REGISTRATION and cbct.frame_uid in h.refers_to]
    registered = {frame for frames in links for frame in frames} - {cbct.frame_uid}
    if registered:
        left = [header for header in left if header.frame_uid in registered | {cbct.frame_uid}]
        if not left:
            which = "not the one of its treatment plan" if cbct.refers_to else "not that of any plan received"
            raise InputError(f"A registration ties the CBCT to a planning CT that is {which}.")
    else:
        left = [header for header in left if header.frame_uid == cbct.frame_uid] or left

    if len(left) > 1:
        labels = ", ".join(sorted(repr(header.label) for header in left))
        raise InputError(
            f"The patient has {len(left)} plans ({labels}), and nothing says which this CBCT is for."
        )
    if conflict := cbct.identity.conflict(left[0].identity):
        raise InputError(f"The CBCT and the plan have the same patient ID, but differ in {conflict}.")
    return left[0]

"""Patients, their plans, and their fractions."""

import io
from functools import cache
from typing import Annotated

from fastapi import HTTPException, Query
from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload, selectinload

from couchside.dicom.objects import read_object
from couchside.dicom.read_structures import read_structures
from couchside.rulebook import load_rulebook
from couchside.rules import Role as StructureRole
from couchside.rules import Rule, assign_rules
from couchside.structures import Structure
from db import choices, expected, search
from db.models import Case, CaseState, Instance, Patient, Role
from db.same_day import day_of
from review.access import Caller, Configuration, Id, Store, found, router_for
from review.rows import patient_row
from review.schemas import (
    Course,
    ExpectedRow,
    Fraction,
    MarkActive,
    PatientQuery,
    PatientRow,
    PlanDetail,
    PlanRow,
    PlanStructure,
)

ROUTERS = viewer, reviewer = router_for(Role.VIEWER), router_for(Role.REVIEWER)
rules_at_start = cache(load_rulebook)
"""The workers too keep the rules that they started with."""


@viewer.get("/patients")
def list_patients(given: Annotated[PatientQuery, Query()], database: Store) -> list[PatientRow]:
    """Patients, with or without a scan, the newest first."""
    query = select(Patient).where(*search.patients_matching(given.q)).order_by(Patient.id.desc())
    with database.read() as session:
        return list(map(patient_row, session.scalars(query.limit(given.limit))))


def _fractions(session: Session, patient: Patient) -> list[Fraction]:
    """A plan that names no issuer and scans that do are one course, as they are for intake."""
    kin = select(Patient.id).filter_by(dicom_id=patient.dicom_id)
    if patient.issuer or len(session.scalars(kin.where(Patient.issuer != "")).all()) > 1:
        kin = kin.where(Patient.issuer.in_(["", patient.issuer]))
    query = select(Case).where(Case.patient_id.in_(kin), Case.state != CaseState.SUPERSEDED)
    query = query.options(joinedload(Case.series), joinedload(Case.plan), selectinload(Case.result))
    cases = sorted(
        session.scalars(query), key=lambda case: (day_of(case.series), case.series.scanned, case.id)
    )
    days = sorted({day_of(case.series) for case in cases})
    return [
        Fraction.model_validate(
            {
                "case": case.id,
                "number": days.index(day_of(case.series)) + 1,
                "scanned": case.series.scanned,
                "received": case.created_at,
                "state": case.state,
                "plan": case.plan.structure_set_id,
                "stale": case.stale_by is not None,
                "structures": {
                    name: each for name, each in case.report["structures"].items() if each["volume_cc"]
                },
            }
        )
        for case in cases
        if case.plan and case.report
    ]


@viewer.get("/patients/{id}")
def show_course(id: Id, database: Store) -> Course:
    """A patient's plans, each structure's figures by fraction, and the changes that were accepted."""
    with database.read() as session:
        patient = found(session, Patient, id)
        plans = [PlanRow(**plan) for plan in choices.list_plans(database, patient.dicom_id)]
        accepted = [
            ExpectedRow(
                id=each.id,
                plan=plan.id,
                structure=name,
                volume_change=each.volume_change,
                flags_beyond=expected.limit(each),
                by=each.by,
                at=each.at,
            )
            for plan in plans
            for name, each in expected.standing(session, plan.id).items()
        ]
        return Course(
            patient=patient_row(patient),
            plans=plans,
            fractions=_fractions(session, patient),
            expected=accepted,
        )


@reviewer.post("/patients/{id}/active")
def mark_active(id: Id, given: MarkActive, caller: Caller, database: Store) -> Course:
    """Mark the plan for scans that do not say which is theirs, or with null clear the mark."""
    with database.read() as session:
        dicom_id = found(session, Patient, id).dicom_id
    choices.mark_active(database, dicom_id, given.plan, caller.name)
    return show_course(id, database)


@reviewer.delete("/expected/{id}", status_code=204)
def withdraw_expected(id: Id, caller: Caller, database: Store) -> None:
    """Have an accepted change flag cases again."""
    expected.withdraw(database, id, caller.name)


def _planned(structure: Structure, rule: Rule) -> PlanStructure:
    return PlanStructure(
        name=structure.name,
        roi_type=structure.roi_type,
        colour=list(structure.colour),
        role=rule.role,
        rule=rule.action,
        organ=rule.organ,
        parent=rule.parent,
        threshold=rule.threshold,
        recognised=rule.role is not StructureRole.OTHER or bool(rule.parent or rule.chosen),
        empty=not (structure.loops or structure.points),
        notes=list(structure.notes),
    )


@viewer.get("/plans/{id}")
def show_plan(id: Id, database: Store, settings: Configuration) -> PlanDetail:
    """Each structure of a plan with the rule that it gets."""
    with database.read() as session:
        instance = session.get(Instance, id)
        patient = session.get_one(Patient, instance.patient_id) if instance else None
    plans = choices.list_plans(database, patient.dicom_id) if patient else []
    if not (instance and patient and (plan := next((each for each in plans if each["id"] == id), None))):
        raise HTTPException(404, f"there is no plan {id}")
    dataset, _ = read_object(io.BytesIO(database.files.get(instance.file)))
    structures = read_structures(dataset)
    rules = assign_rules(structures, rules_at_start(settings.rules))
    return PlanDetail(
        **plan, patient=patient_row(patient), structures=[_planned(s, rules[s.name]) for s in structures]
    )

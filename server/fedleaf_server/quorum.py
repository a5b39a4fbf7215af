"""Asking a question of the labs until enough of them answer it."""

from collections.abc import Callable, Collection

from fedleaf_common.protocol.messages import Failure
from fedleaf_server import registration
from fedleaf_server.aggregation.plain import Aggregate, LostError, Query, TooFewError
from fedleaf_server.federation import Federation
from fedleaf_server.labs.exchange import Failures, LeftOut


def collect(
    federation: Federation, label: str, query_without: Callable[[Collection[str]], Query]
) -> tuple[Aggregate, LeftOut]:
    """Return a sum, and why any lab is not in it. Raises LostError if it could not be unmasked.

    `query_without` makes the query for all labs but some: those that failed are not asked again if the rest suffice.
    """
    presence = federation.presence
    failed: LeftOut = {}
    attempt = 0
    while True:
        attempt += 1
        unenrolled = {} if federation.aggregator.begun(label) else _await_quorum(federation, label)
        query = query_without(failed)
        try:
            with federation.exchange.one_round():
                total = federation.aggregator.sum(query)
            return total, {**unenrolled, **failed, **total.left_out}
        except LostError:
            raise
        except TooFewError as error:
            failed |= error.left_out
            rest = query.questions.keys() & presence.present().keys() - failed.keys()
            if not error.left_out or len(rest) < presence.quorum:
                federation.report_left_out({**unenrolled, **failed}, label)
                presence.wait(f"Too few labs completed {label}.{_advice(failed)}", failures=attempt)
                failed = {}


def in_circle_order(federation: Federation, labs: Collection[str]) -> list[str]:
    """Return labs with those that can later tune the fusion together side by side, so that they share circles."""
    profiles = {lab: federation.history.labs[lab].profile for lab in sorted(labs)}
    return sorted(profiles, key=lambda lab: (profiles[lab].noise > 0, profiles[lab].members))


def _advice(failed: LeftOut) -> str:
    if not failed:
        return " A sum needs three labs, unless all join with --allow-two-labs."
    if Failure.SILENT in failed.values():
        return " If labs need longer, raise --deadline."
    return ""


def _await_quorum(federation: Federation, label: str) -> Failures:
    """Wait until enough labs are here, and return why any newcomer could not be enrolled."""
    presence = federation.presence
    while True:
        unenrolled = registration.enrol_newcomers(federation)
        present = presence.present()
        sharing = [lab for lab in federation.enrolled_labs() if federation.history.shared_by(lab)]
        here = [lab for lab in sharing if lab in present]
        needed = presence.quorum
        if len(here) >= needed:
            return unenrolled
        absent = [lab for lab in sharing if lab not in present]
        remedy = f"Absent: {', '.join(absent)}." if absent else "Invite another lab."
        presence.wait(f"{label.capitalize()} needs {needed} labs, and has {len(here)}. {remedy}")

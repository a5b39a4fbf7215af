"""Learning what each lab holds, and settling which backbones a run shares."""

from collections import Counter
from collections.abc import Collection, Mapping

from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import BackboneSpec, Failure, LabError, Profile
from fedleaf_server.checkpoint import Enrolled
from fedleaf_server.federation import Federation
from fedleaf_server.labs.exchange import Failures


def begin(federation: Federation) -> None:
    """Wait for the labs, enrol them, and share each backbone of which enough of them hold the same copy."""
    presence = federation.presence
    last_tried: Mapping[str, int] = {}
    tries = 0
    while not federation.history.limits:
        present = presence.present()
        expected = presence.expected
        if len(present) < expected:
            presence.wait(f"{len(present)} of {expected} labs are here. `server status` names the others.")
            continue
        tries = tries + 1 if present == last_tried else 1
        last_tried = present
        labs, failures = _ask_profiles(federation, known=())
        federation.history.set_labs(labs)
        federation.report_left_out(failures, "the start")
        profiles = [enrolled.profile for enrolled in labs.values()]
        floor = max((profile.min_labs for profile in profiles), default=1)
        if len(profiles) < expected:
            presence.wait("Too few labs described themselves.", failures=tries)
        elif len(profiles) < floor:
            problem = f"A sum needs {floor} labs. Invite another, or let both join with --allow-two-labs."
            presence.wait(problem, failures=tries)
        else:
            _share_backbones(federation, profiles, floor)
            if not federation.history.limits:
                problem = f"No {floor} labs have the same backbone. Let them join without a recipe of their own."
                if any(pin.is_solved for profile in profiles for pin in profile.pins.values()):
                    problem += " Labs with --epsilon or --local-heads add nothing to a solved member: they need a tail."
                presence.wait(problem, failures=tries)
    federation.save()


def enrol_newcomers(federation: Federation) -> Failures:
    """Enrol each lab that is new or has a new key, and return why any could not be."""
    labs, failures = _ask_profiles(federation, known=federation.enrolled_labs())
    for lab, enrolled in labs.items():
        federation.history.add_lab(lab, enrolled)
    if labs:
        federation.save()
    return failures


def _ask_profiles(federation: Federation, known: Collection[str]) -> tuple[dict[str, Enrolled], Failures]:
    """The profiles of the labs that are here and not yet known, in order of name, and why any gave none."""
    keys = federation.presence.public_keys()
    waiting = [lab for lab in federation.presence.present() if lab in keys and lab not in known]
    labs: dict[str, Enrolled] = {}

    def accept(lab: str, profile: Profile) -> None:
        sized = all(pin.last_part in pin.parts for pin in profile.pins.values())
        if profile.reach.keys() != profile.pins.keys() or not sized:
            raise LabError(Failure.MALFORMED)
        labs[lab] = Enrolled(key=keys[lab], profile=profile)

    failures = federation.exchange.ask(dict.fromkeys(waiting, messages.Describe()), Profile, accept, brief=True)
    return dict(sorted(labs.items())), failures


def _share_backbones(federation: Federation, profiles: list[Profile], floor: int) -> None:
    history = federation.history
    for name in dict.fromkeys(name for profile in profiles for name in profile.pins):
        holders = [profile for profile in profiles if name in profile.pins]
        commonest = Counter(profile.pins[name].digest for profile in holders).most_common(1)[0][0]
        agreeing = [profile for profile in holders if profile.pins[name].digest == commonest]
        if len(agreeing) < floor:
            federation.progress.warn(
                f"{name} stays local: fewer than {floor} labs have it with the same pretrained weights and settings."
            )
            continue
        pin = agreeing[0].pins[name]
        if not _enough_without_budgets(federation, name, pin, floor):
            continue
        if history.pins.get(name) != pin:
            if name in history.pins:
                federation.progress.warn(
                    f"{name} starts afresh: the labs now have other pretrained weights, or train other layers of it."
                )
            federation.state.pin(name, pin)
        in_most_ensembles = 2 * sum(name in profile.members for profile in agreeing) > len(profiles)
        history.share(name, limit=max(profile.reach[name] for profile in agreeing), naming=in_most_ensembles)


def _enough_without_budgets(federation: Federation, name: str, pin: BackboneSpec, floor: int) -> bool:
    """Whether a backbone can be shared, though some of its labs have a privacy budget. Says what those change."""
    holders = {lab: e.profile for lab, e in federation.history.labs.items() if e.profile.pins.get(name) == pin}
    budgeted = ", ".join(lab for lab, profile in holders.items() if profile.noise)
    others = sum(not profile.noise for profile in holders.values())
    too_few = f"A sum needs {floor} labs without a privacy budget, and {budgeted} has one"
    if budgeted and others and others < floor:
        outcome = "stays local" if pin.is_solved else "trains only its projection, in every lab"
        federation.progress.warn(f"{name} {outcome}. {too_few}. One more lab without a budget may mend that.")
    elif budgeted and others and not pin.is_solved:
        federation.progress.note(f"The projection of {name} takes in noisy changes from {budgeted}.")
    return others >= floor or not pin.is_solved

"""Real labs, behind the real ClientApp and masking, against a server that asks for what it should not."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from flwr.app import Message

import support
from fedleaf_client.app import client_app
from fedleaf_client.build import dp_trainer_for, masker_for
from fedleaf_client.data import split
from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.finalisation import OUTCOME_FILE
from fedleaf_client.lab import Lab
from fedleaf_client.privacy.masking import MAX_CANDIDATES
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common import identity, updates
from fedleaf_common.classes import names
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.fusion import selection
from fedleaf_common.fusion.rules import soft_vote
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages, wire
from fedleaf_common.protocol.messages import Contribution, Failure, LabError
from fedleaf_common.results import LabOutcome, Traffic, Tuning
from fedleaf_common.secure_sum import recovery
from fedleaf_common.secure_sum.terms import Terms
from fedleaf_common.storage import files
from fedleaf_simulations.runtime.in_process import InProcessGrid
from support import CLASSES, MOBILENET, make_lab

LABS = ("a", "b", "c")
ROUNDS = 2
TAIL, PROJECTION = f"tail/{MOBILENET}", f"projection/{MOBILENET}"
COUNTS = {
    messages.Train: ("validation", "trained"),
    messages.Review: ("validation",),
    messages.ScoreMembers: ("counts",),
    messages.ScoreFusions: ("counts",),
    messages.Compare: ("counts",),
    messages.Calibrate: (),
}


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """All the labs have these few photos, and one step to a round."""
    root = tmp_path_factory.mktemp("lab")
    photos = split.split(read_dataset(make_lab(root / "lab", CLASSES[:2], train=10, test=1), Progress()))
    recipe = Recipe(members=[{"backbone": MOBILENET, "size": 64}], training={"min_steps": 1, "max_steps": 1})
    extractor = support.extractor(recipe, root / "cache", rounds=ROUNDS, alone=False, bfloat16=False)
    return LocalTrainer(photos, extractor)


class Server:
    """Sends whatever a test asks. A lab's refusal is raised as a LabError."""

    def __init__(self, trainer, folder):
        self.trainer, self.folder, self.labs = trainer, folder, {}
        self.pins = dict(trainer.extractor.digests)
        self.offset = np.full(trainer.extractor.backbones[MOBILENET].pin.length, 1e-4, updates.OFFSET)
        self.grid = InProcessGrid(client_app(lambda context: self.labs[LABS[context.node_id - 11]]), range(11, 14))
        self.restart()

    def restart(self, run="run", min_labs=3, epsilon=None):
        """Start each lab afresh from its home. Only lab a gets `epsilon`."""
        for name in LABS:
            trainer = LocalTrainer(replace(self.trainer.dataset, name=name), self.trainer.extractor)
            home, extractor = self.folder / name, trainer.extractor
            with patch.object(extractor, "plan", extractor.plan.model_copy(update={"epsilon": epsilon})):
                privacy = dp_trainer_for(trainer, run, home=home, folder=home / run) if name == "a" else None
            masker = masker_for(trainer, run, home=home, min_labs=min_labs, accept=dict)
            self.labs[name] = Lab(trainer, home / run, None, Progress(), masker=masker, privacy=privacy)

    def ask(self, lab, request, kind):
        (reply,) = self.grid.send_and_receive([Message(wire.pack(request), 11 + LABS.index(lab), request.message_type)])
        if reply.has_error():
            raise LabError(Failure(reply.error.code))
        return wire.unpack(kind, reply.content)

    def weights(self, offset=None):
        offset = self.offset if offset is None else offset
        digests = {MOBILENET: messages.array_digest(offset)}
        return {"naming": [MOBILENET], "pins": self.pins, "digests": digests, "offsets": {MOBILENET: offset}}

    def train(self, **changed):
        fields = {"after": 0, "number": 1, "limits": {MOBILENET: 0.001}, "levels": updates.levels_for(3)}
        return messages.Train(**fields | self.weights() | changed)

    def deliver(self, labs=LABS, **changed):
        """Returns the delivery's identity, and the last lab's receipt."""
        fields = {"after": ROUNDS, "trained": names.sketch([]), "contributed": [MOBILENET]}
        request = messages.Deliver(**fields | self.weights() | changed)
        receipts = [self.ask(lab, request, messages.Receipt) for lab in labs]
        return request.identity, receipts[-1]

    def open(self, question, labs=LABS, arrays=None, **changed):
        """Take a sum up to the contributions. Returns each lab's question."""
        keys = {lab: identity.public_pem(self.labs[lab].masker.key) for lab in labs}
        offers = {lab: self.ask(lab, messages.Open(sum_id="1", keys=keys), messages.Offered).offer for lab in labs}
        if arrays is None:
            arrays = [PROJECTION] if isinstance(question, messages.Train) else []
        fields = {"groups": dict.fromkeys(arrays, labs), "counts": COUNTS[type(question)], "circles": [labs]}
        self.terms = Terms(offers=offers, **fields | changed)
        dealt = {lab: self.ask(lab, messages.Share(terms=self.terms), messages.Shares).shares for lab in labs}
        return {lab: question.model_copy(update={"packets": {p: dealt[p][lab] for p in labs}}) for lab in labs}

    def contribute(self, question, **terms):
        """Lab a's contribution to a new sum."""
        return self.ask("a", self.open(question, **terms)["a"], Contribution)

    def total(self, question, **terms):
        return self.unmask(self.open(question, **terms))

    def unmask(self, questions):
        sent = [self.ask(lab, question, Contribution).arrays for lab, question in questions.items()]
        totals = {name: np.sum([arrays[name] for arrays in sent], 0, array.dtype) for name, array in sent[0].items()}
        signed = {lab: self.ask(lab, messages.Confirm(survivors=LABS), messages.Signature).signature for lab in LABS}
        request = messages.Unmask(survivors=LABS, signatures=signed)
        revealed = {lab: self.ask(lab, request, messages.Shares).shares for lab in LABS}
        recovery.unmask(totals, self.terms, questions["a"].subject, LABS, revealed)
        return totals


@pytest.fixture
def server(trainer, tmp_path):
    return Server(trainer, tmp_path)


def refusal(step, *arguments, **options):
    with pytest.raises(LabError) as caught:
        step(*arguments, **options)
    return caught.value.failure


def as_bytes(contribution):
    return [(name, array.tobytes()) for name, array in contribution.arrays.items()]


def test_an_honest_round_is_summed(server):
    total = server.total(server.train())
    assert total[PROJECTION].any()
    assert total["validation"][1] == 3 * len(server.trainer.validation) > 0
    assert all(names.in_sketch(leaf_class.key, total["trained"]) for leaf_class in server.trainer.dataset.classes)


@pytest.mark.parametrize(
    ("changed", "failure"),
    [
        pytest.param(
            lambda s: {"offsets": {MOBILENET: 2 * s.offset}}, Failure.MALFORMED, id="not the digest's weights"
        ),
        pytest.param(lambda s: {"offsets": {}}, Failure.MALFORMED, id="a digest without weights"),
        pytest.param(lambda s: {"digests": {}}, Failure.MALFORMED, id="weights without a digest"),
        pytest.param(lambda s: s.weights(0 * s.offset), Failure.MALFORMED, id="unmoved weights as moved"),
        pytest.param(lambda s: s.weights(np.inf * s.offset), Failure.MALFORMED, id="infinite weights"),
        pytest.param(lambda s: s.weights(s.offset[1:]), Failure.MALFORMED, id="too few weights"),
        pytest.param(lambda s: {"pins": {MOBILENET: "other"}}, Failure.OTHER_BACKBONE, id="another backbone"),
        pytest.param(lambda s: {"limits": {}}, Failure.MALFORMED, id="no scale"),
        pytest.param(lambda s: {"limits": {MOBILENET: 30}}, Failure.POLICY, id="a limit that rounds to zero"),
        pytest.param(lambda s: {"levels": 1}, Failure.POLICY, id="too few levels"),
        pytest.param(lambda s: {"levels": updates.levels_for(2)}, Failure.MASKING, id="overflow"),
        pytest.param(lambda s: {"number": ROUNDS + 1}, Failure.POLICY, id="a round beyond those announced"),
        pytest.param(lambda s: {"after": 1}, Failure.POLICY, id="a round from its own result"),
    ],
)
def test_a_dishonest_round_is_refused(server, changed, failure):
    assert refusal(server.contribute, server.train(**changed(server))) == failure


@pytest.mark.parametrize(
    ("terms", "failure"),
    [
        pytest.param({"labs": ("a", "b")}, Failure.MASKING, id="two labs"),
        pytest.param({"groups": {TAIL: ("a", "b")}}, Failure.MASKING, id="an array of two labs"),
        pytest.param({"circles": [("a",)]}, Failure.MASKING, id="a circle of one"),
        pytest.param({"circles": [("a", "a", "a", "b", "c")]}, Failure.MASKING, id="a lab as its own cover"),
        pytest.param({"arrays": ["validation"], "counts": ["trained"]}, Failure.POLICY, id="counts without a circle"),
        pytest.param({"arrays": ["fall"]}, Failure.MASKING, id="its fall"),
    ],
)
def test_dishonest_terms_are_refused(server, terms, failure):
    assert refusal(server.contribute, server.train(), **terms) == failure


def test_a_bug_at_a_lab_is_logged_there_and_only_its_code_travels(server, monkeypatch, capsys):
    def read_secret(*_):
        raise KeyError("secret.jpg")

    monkeypatch.setattr(updates, "lab_weight", read_secret)
    request = messages.Describe()
    (reply,) = server.grid.send_and_receive([Message(wire.pack(request), 11, request.message_type)])
    assert (reply.error.code, reply.error.reason) == (Failure.INTERNAL, "INTERNAL")
    assert "in read_secret" in capsys.readouterr().err


def test_nothing_is_answered_outside_a_masked_sum(server):
    assert refusal(server.ask, "a", server.train(), Contribution) == Failure.MASKING


def test_labs_that_were_given_different_weights_unmask_nothing(server):
    questions = server.open(server.train())
    questions["c"] = questions["c"].model_copy(update=server.weights(2 * server.offset) | {"naming": (MOBILENET,)})
    assert refusal(server.unmask, questions) == Failure.MASKING


@pytest.mark.parametrize("array", [TAIL, PROJECTION, f"energy/{TAIL}"])
def test_no_part_of_a_round_is_given_to_a_second_sum_in_this_run_or_another(server, array):
    server.total(server.train(), arrays=[array])
    for run in ("run", "another"):
        server.restart(run)
        assert refusal(server.contribute, server.train(), arrays=[array]) == Failure.REPEATED


@pytest.mark.parametrize("now", [{"run": "another", "min_labs": 2}, {"min_labs": 3}], ids=["run", "floor"])
def test_a_sum_does_not_outlast_the_settings_that_it_was_opened_under(server, now):
    server.restart(min_labs=2)
    question = server.open(server.train(), labs=("a", "b"))["a"]
    server.restart(**now)
    assert refusal(server.ask, "a", question, Contribution) == Failure.MASKING


@pytest.mark.parametrize("epsilon", [None, 3])
def test_a_lab_that_restarts_during_its_upload_sends_the_same_bytes_and_no_other_value(server, epsilon):
    server.restart(epsilon=epsilon)
    questions = server.open(server.train())
    first = server.ask("a", questions["a"], Contribution)
    server.restart(epsilon=epsilon)
    assert as_bytes(server.ask("a", questions["a"], Contribution)) == as_bytes(first)
    assert refusal(server.ask, "a", questions["a"].model_copy(update={"number": 2}), Contribution) == Failure.MASKING
    assert np.count_nonzero(server.unmask(questions)["trained"]) <= 16, "the masks cancel, and leave two classes' slots"


@pytest.mark.parametrize("lost", ["masked-answer.safetensors", "masking.json"])
def test_a_power_cut_before_a_contribution_leaves_costs_no_round(server, monkeypatch, lost):
    questions, write, written = server.open(server.train()), files.write_atomically, []

    def cut(path, *arguments, **options):
        written.append(path.name)
        if path.name == lost and "masked-answer.safetensors" in written:
            raise OSError
        write(path, *arguments, **options)

    with patch.object(files, "write_atomically", cut):
        assert refusal(server.ask, "a", questions["a"], Contribution) == Failure.STORAGE
    server.restart()
    assert np.count_nonzero(server.unmask(questions)["trained"]) <= 16


def test_a_stored_contribution_is_never_sent_in_another_sum(server):
    path = server.folder / "a" / "masked-answer.safetensors"
    server.contribute(server.train())
    earlier = path.read_bytes()
    question = server.open(server.train())["a"]
    server.ask("a", question, Contribution)
    path.write_bytes(earlier)
    assert refusal(server.ask, "a", question, Contribution) == Failure.MASKING


def test_a_delivery_is_reviewed_once_whichever_round_the_review_names(server):
    delivered, _ = server.deliver()
    server.total(messages.Review(after=ROUNDS, delivered=delivered))
    assert refusal(server.contribute, messages.Review(after=0, delivered=delivered)) == Failure.REPEATED


def test_counts_are_given_only_of_the_delivery_that_the_question_names(server):
    assert refusal(server.contribute, messages.ScoreMembers(delivered="none yet")) == Failure.MALFORMED
    delivered, _ = server.deliver()
    assert refusal(server.contribute, messages.Review(after=ROUNDS + 1, delivered=delivered)) == Failure.MALFORMED
    misfit = messages.ScoreFusions(delivered=delivered, number=1, candidates=[soft_vote(2)])
    assert refusal(server.contribute, misfit) == Failure.MALFORMED
    server.deliver(["a"], **server.weights(2 * server.offset))
    for question in (messages.Review(after=0, delivered=delivered), messages.ScoreMembers(delivered=delivered)):
        assert refusal(server.contribute, question) == Failure.MALFORMED


@pytest.mark.parametrize("pins", [{}, {"pins": {"only c's": "x"}}], ids=["unmoved", "none of its own"])
def test_a_lab_that_scored_none_of_the_delivered_weights_does_not_pass_for_cover(server, pins):
    server.deliver(["a"])
    delivered, receipt = server.deliver(["a"], digests={}, offsets={}, **pins)
    assert not receipt.tunes
    for question in (messages.Review(after=0, delivered=delivered), messages.ScoreMembers(delivered=delivered)):
        assert refusal(server.contribute, question) == Failure.OTHER_BACKBONE


def test_a_lab_with_a_budget_gives_no_fusion_counts_and_no_tail(server):
    server.restart(epsilon=3)
    assert refusal(server.contribute, server.train(), arrays=[TAIL]) == Failure.MASKING
    delivered, receipt = server.deliver(["a"])
    assert not receipt.tunes
    assert refusal(server.contribute, messages.ScoreMembers(delivered=delivered)) == Failure.POLICY


def test_fusion_candidates_are_capped(server):
    candidates = [soft_vote(1)] * (MAX_CANDIDATES + 1)
    question = messages.ScoreFusions(delivered=server.deliver()[0], number=1, candidates=candidates)
    assert refusal(server.contribute, question) == Failure.POLICY


def test_no_reply_tells_whether_a_filter_holds_a_labs_classes(trainer, tmp_path):
    """Told that it completed no round, a lab keeps the backbones only if others trained all its classes."""
    keys = [leaf_class.key for leaf_class in trainer.dataset.classes]
    replies, local = [], []
    for tested in (keys, keys[1:]):
        server = Server(trainer, tmp_path / str(len(tested)))
        delivered, receipt = server.deliver(trained=names.sketch(tested), contributed=[])
        review = server.total(messages.Review(after=ROUNDS, delivered=delivered))
        members = server.total(messages.ScoreMembers(delivered=delivered))["counts"]
        trials = selection.trials_of({"Soft vote": soft_vote(1)}, np.zeros((1, 6), int))
        tuning = Tuning(trials=trials, chosen="Soft vote", exchanges=1, candidates=1, left_out={}, backbones=[])
        done = server.ask("a", messages.Finish(tuning=tuning, rounds=[], traffic=Traffic()), messages.Done)
        replies.append((receipt, review["validation"].tolist(), members.tolist(), done))
        local.append(list(files.load(LabOutcome, server.labs["a"].home / OUTCOME_FILE).local))
    assert replies[0] == replies[1]
    assert local == [[], [MOBILENET]]


def test_a_calibration_is_summed_once_and_only_of_delivered_members(server):
    delivered, _ = server.deliver()
    question = messages.Calibrate(delivered=delivered, members=[MOBILENET], fusion=soft_vote(1))
    arrays = [updates.COSTS, updates.REMOTENESS]
    other = question.model_copy(update={"members": ("other",)})
    assert refusal(server.contribute, other, arrays=arrays) == Failure.POLICY
    assert server.total(question, arrays=arrays)[updates.COSTS].min() > 0
    server.restart(run="next run")
    server.deliver()
    assert refusal(server.contribute, question, arrays=arrays) == Failure.REPEATED


def test_a_lab_that_does_not_train_alone_adds_no_zeros_to_a_comparison(server):
    delivered, _ = server.deliver()
    tuning = Tuning(trials=[], chosen="", exchanges=0, candidates=0, left_out={})
    assert refusal(server.contribute, messages.Compare(delivered=delivered, tuning=tuning)) == Failure.POLICY


def test_a_solved_member_never_gives_the_same_answer_to_two_questions(trainer, tmp_path):
    recipe = Recipe(members=[{"backbone": MOBILENET, "size": 64, "solved": True}])
    solver = LocalTrainer(trainer.dataset, support.extractor(recipe, tmp_path)).solver(f"{MOBILENET}.solved", {})
    assert (solver.survey(1, 1) == solver.survey(1, 1)).all() and (solver.survey(1, 1) != solver.survey(2, 1)).any()
    start = np.zeros_like(solver.alone())
    first, again, second = (solver.round(start, round_number, 1 / 3).change for round_number in (1, 1, 2))
    assert (first == again).all() and np.linalg.norm(first - second) > 0.03 * np.linalg.norm(first)

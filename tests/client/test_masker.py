"""What a lab refuses to add to a sum."""

import stat

import numpy as np
import pytest

from fedleaf_client.privacy.masking import MAX_CANDIDATES, Masker
from fedleaf_common import identity
from fedleaf_common.fusion.rules import soft_vote
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Contribution, Failure, LabError
from fedleaf_common.secure_sum.terms import Terms


def ask(folder, question, groups=None, counts=("counts",)):
    """Lab a's contribution to a new sum. Every lab is started afresh from its home."""
    rules = {"run_id": "run", "seed": 0, "basis": "", "min_labs": 3, "accept": dict}
    labs = {lab: Masker(folder / lab, lab=lab, **rules) for lab in "abc"}
    opening = messages.Open(sum_id="1", keys={lab: identity.public_pem(masker.key) for lab, masker in labs.items()})
    offers = {lab: masker.open(opening, weight=2).offer for lab, masker in labs.items()}
    terms = Terms(offers=offers, groups=groups or {}, counts=counts, circles=[tuple("abc")])
    packets = {lab: masker.share(messages.Share(terms=terms)).shares["a"] for lab, masker in labs.items()}
    answer = Contribution(arrays={"counts": np.zeros(6, int)})
    return labs["a"].contribute(question.model_copy(update={"packets": packets}), lambda: answer)


def refusal(*arguments, **options):
    with pytest.raises(LabError) as caught:
        ask(*arguments, **options)
    return caught.value.failure


def test_a_sum_that_could_overflow_is_refused_before_the_round(tmp_path):
    def train(levels):
        return messages.Train(after=0, pins={}, digests={}, offsets={}, number=1, limits={}, levels=levels)

    assert refusal(tmp_path, train(2**15 // 6 + 1)) == Failure.MASKING
    assert ask(tmp_path, train(2**15 // 6)).arrays["counts"].all()


def test_the_cap_on_candidates_survives_a_restart(tmp_path):
    def fusions(number, count):
        return messages.ScoreFusions(delivered="", number=number, candidates=[soft_vote(2)] * count)

    ask(tmp_path, fusions(1, MAX_CANDIDATES - 1))
    ask(tmp_path, fusions(2, 1))
    assert refusal(tmp_path, fusions(3, 1)) == Failure.POLICY


def test_counts_cannot_be_passed_off_as_weights_to_escape_their_circle(tmp_path):
    assert (
        refusal(tmp_path, messages.ScoreMembers(delivered=""), groups={"counts": tuple("abc")}, counts=())
        == Failure.POLICY
    )


def test_a_labs_secrets_are_its_owners_alone(tmp_path):
    ask(tmp_path, messages.ScoreMembers(delivered=""))
    assert {stat.S_IMODE((tmp_path / "a" / name).stat().st_mode) for name in ("key.pem", "masking.json")} == {0o600}

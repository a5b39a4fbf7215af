"""The masking protocol by itself, against a server that follows it and one that does not."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedleaf_common import identity
from fedleaf_common.secure_sum import masks, recovery, shamir
from fedleaf_common.secure_sum.participant import Participant, ProtocolError
from fedleaf_common.secure_sum.terms import Terms

KEYS = {lab: identity.new_key() for lab in "abcdefghi"}
PUBLIC = {lab: identity.public_pem(key) for lab, key in KEYS.items()}


class Sum:
    def __init__(self, labs, circles=None, rare="", bound=(), runs=None):
        self.labs = {lab: Participant(lab=lab, run=(runs or {}).get(lab, ""), sum_id="1", keys=PUBLIC) for lab in labs}
        offers = {lab: p.open(KEYS[lab], weight=1, min_labs=3, circle=bound) for lab, p in self.labs.items()}
        groups = {"weights": tuple(labs)} | ({"rare": tuple(rare)} if rare else {})
        self.terms = Terms(offers=offers, groups=groups, counts=["counts"], circles=map(tuple, circles or [labs]))
        chance = np.random.default_rng(len(labs))
        self.values = {
            lab: {
                "weights": chance.integers(-3000, 3000, 500, np.int16),
                "rare": chance.integers(-3000, 3000, 500, np.int16),
                "counts": chance.integers(0, 10**12, (3, 6)),
            }
            for lab in labs
        }

    def reoffer(self, lab, **keys):
        """A dishonest lab signs an offer with other keys."""
        offer = self.terms.offers[lab].model_copy(update=keys)
        self.labs[lab].offer = offer = offer.model_copy(update={"signature": identity.sign(KEYS[lab], offer.statement)})
        self.terms = self.terms.model_copy(update={"offers": self.terms.offers | {lab: offer}})

    def share(self):
        dealt = {lab: participant.share(self.terms) for lab, participant in self.labs.items()}
        for lab, participant in self.labs.items():
            participant.receive({peer: packets[lab] for peer, packets in dealt.items()})
        return self

    def contribute(self, labs, subjects=None):
        self.masked = {lab: self.labs[lab].contribute(self.values[lab], (subjects or {}).get(lab, "s")) for lab in labs}
        return self

    def reveal(self, survivors, answering):
        signatures = {lab: self.labs[lab].confirm(KEYS[lab], list(survivors)) for lab in answering}
        return {lab: self.labs[lab].unmask(list(survivors), signatures) for lab in answering}

    def unmasked(self, survivors, revealed):
        totals = self.total(self.masked, survivors)
        recovery.unmask(totals, self.terms, "s", list(survivors), revealed)
        return totals

    def total(self, values, labs):
        added = {
            name: [values[lab][name] for lab in labs if lab in self.terms.adding_to(name)]
            for name in self.masked[labs[0]]
        }
        return {name: np.sum(arrays, 0, arrays[0].dtype) for name, arrays in added.items()}


@given(st.binary(min_size=32, max_size=32), st.integers(2, 6), st.integers(0, 3), st.randoms())
def test_enough_shares_give_the_secret_and_fewer_do_not(secret, threshold, spare, chance):
    shares = list(enumerate(shamir.split(secret, threshold=threshold, count=threshold + spare), 1))
    chance.shuffle(shares)
    assert shamir.combine(dict(shares[:threshold])) == secret
    assert shamir.combine(dict(shares[: threshold - 1])) != secret


@given(st.integers(3, 9), st.data())
def test_masked_sums_are_exact_for_any_dropouts_within_the_threshold(count, data):
    labs = data.draw(st.permutations(list(KEYS)[:count]))
    run = Sum(sorted(labs)).share()
    survivors = labs[: data.draw(st.integers(run.terms.threshold, count))]
    answering = survivors[: data.draw(st.integers(run.terms.threshold, len(survivors)))]
    totals = run.contribute(survivors).unmasked(survivors, run.reveal(survivors, answering))
    plain = run.total(run.values, survivors)
    assert np.array_equal(totals["weights"], plain["weights"])
    assert (totals["counts"] == plain["counts"]).mean() == (len(survivors) == count), "a broken circle stays masked"


@given(st.integers(3, 9), st.data())
def test_below_the_threshold_no_lab_reveals_a_share_and_fewer_shares_unmask_nothing(count, data):
    labs = list(KEYS)[:count]
    run = Sum(labs).share().contribute(labs)
    few = data.draw(st.permutations(labs))[: data.draw(st.integers(1, run.terms.threshold - 1))]
    for survivors in (few, labs):
        with pytest.raises(ProtocolError, match="too few labs"):
            run.reveal(survivors, few)
    revealed = run.reveal(labs, labs)
    guess = run.unmasked(labs, {lab: revealed[lab] for lab in few})
    assert (guess["weights"] == run.total(run.values, labs)["weights"]).mean() < 0.02


def test_a_lab_falsely_called_dropped_stays_masked():
    run = Sum("abcd").share().contribute("abcd")
    revealed = run.reveal("abc", "abc")
    secrets = [shamir.combine({run.terms.point(lab): revealed[lab][peer] for lab in "abc"}) for peer in "abcd"]
    assert secrets == [*(run.labs[lab].seed for lab in "abc"), run.labs["d"].mask_secret]
    for lab in "abc":
        with pytest.raises(ProtocolError, match="over other labs"):
            run.reveal("abcd", lab)


def test_no_two_lists_of_survivors_can_both_gather_enough_signatures():
    run = Sum("abcdefg").share().contribute("abcdefg")
    signatures = {lab: run.labs[lab].confirm(KEYS[lab], list("abcdefg")) for lab in "abc"}
    signatures |= {lab: run.labs[lab].confirm(KEYS[lab], list("bcdefg")) for lab in "defg"}
    for lab, survivors in (("a", "abcdefg"), ("d", "bcdefg")):
        with pytest.raises(ProtocolError, match="too few labs confirmed"):
            run.labs[lab].unmask(list(survivors), signatures)


def test_an_array_of_a_few_labs_is_summed_over_three_of_them_or_not_at_all():
    run = Sum("abcdefg", rare="abcd").share().contribute("abcdefg")
    with pytest.raises(ProtocolError, match="too few labs"):
        run.reveal("abefg", "a")
    totals = run.unmasked("abcefg", run.reveal("abcefg", "abcefg"))
    assert np.array_equal(totals["rare"], run.total(run.values, "abc")["rare"])


def test_an_array_is_not_unmasked_behind_the_backs_of_its_own_labs():
    """They would not know that it is spent, and would let it be summed again without one of them."""
    run = Sum("abcdefghi", rare="abcd").share().contribute("abcdefghi")
    with pytest.raises(ProtocolError, match="too few labs confirmed"):
        run.reveal("abcdefghi", "cdefghi")
    assert run.reveal("abcdefghi", "bcdefgh")


def test_labs_that_were_asked_different_things_give_no_usable_sum():
    run = Sum("abc").share().contribute("abc", {"c": "other weights"})
    with pytest.raises(ProtocolError, match="too few labs confirmed"):
        run.reveal("abc", "abc")


def test_masks_are_fresh_and_serve_once():
    first, second = (Sum("abc").share().contribute("a") for _ in range(2))
    assert (first.masked["a"]["weights"] == second.masked["a"]["weights"]).mean() < 0.02
    with pytest.raises(ProtocolError, match="out of turn"):
        first.contribute("a")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"labs": "ab"}, "too few labs"),
        ({"labs": "abcd", "rare": "ab"}, "too few labs"),
        ({"labs": "abcde", "circles": ["ab", "cde"]}, "a circle has too few labs"),
        ({"labs": "abc", "circles": ["aaabc"]}, "names a lab twice"),
        ({"labs": "abcd", "circles": ["abc", "bcd"]}, "overlap"),
        ({"labs": "abcd", "bound": "abc"}, "moved to another circle"),
        ({"labs": "abc", "runs": {"c": "other"}}, "other settings"),
    ],
)
def test_unsound_terms_are_refused(arguments, problem):
    with pytest.raises(ProtocolError, match=problem):
        Sum(**arguments).share()


def test_a_server_cannot_put_its_own_key_in_a_peers_place():
    run = Sum("abc")
    impostor = Participant(lab="c", run="", sum_id="1", keys=PUBLIC).open(KEYS["d"], weight=1, min_labs=3, circle=())
    swapped = run.terms.offers["c"].model_copy(update={"mask_key": impostor.mask_key})
    for offer in (impostor, swapped):
        with pytest.raises(ProtocolError, match="trusted signature"):
            run.labs["a"].share(run.terms.model_copy(update={"offers": run.terms.offers | {"c": offer}}))


@pytest.mark.parametrize("own", ["mask_key", "channel_key"])
@pytest.mark.parametrize("copied", ["mask_key", "channel_key"])
@pytest.mark.parametrize("top_bit", [0, 0x80])
def test_a_key_that_repeats_a_peers_in_any_spelling_is_refused(own, copied, top_bit):
    run = Sum("abc")
    key = getattr(run.terms.offers["a"], copied)
    run.reoffer("c", **{own: key[:-1] + bytes([key[-1] ^ top_bit])})
    with pytest.raises(ProtocolError, match="repeated or unusable"):
        run.labs["b"].share(run.terms)


@pytest.mark.parametrize("own", ["mask_key", "channel_key"])
@pytest.mark.parametrize("point", [0, 1, 2**255 - 20])
def test_a_key_of_low_order_is_refused_as_a_fault_of_the_sum(own, point):
    run = Sum("abc")
    run.reoffer("c", **{own: point.to_bytes(32, "little")})
    with pytest.raises(ProtocolError, match="repeated or unusable"):
        run.labs["b"].share(run.terms)


def test_masks_with_two_peers_do_not_cancel_even_if_a_repeated_key_were_let_through(monkeypatch):
    """Lab b subtracts its masks with a and adds those with c. Its own mask comes off in every sum."""
    monkeypatch.setattr(Participant, "_check", lambda *_: None)
    run = Sum("abc")
    a = run.terms.offers["a"]
    run.labs["c"].channel_secret = run.labs["a"].channel_secret
    run.reoffer("c", mask_key=a.mask_key, channel_key=a.channel_key)
    for name, array in run.share().contribute("b").masked["b"].items():
        masks.apply(array, masks.derive(run.labs["b"].seed, "own", run.terms.digest, "s", name), add=False)
        assert (array == run.values["b"][name]).mean() < 0.02


def test_shares_are_sealed_for_one_peer():
    run = Sum("abc")
    dealt = {lab: participant.share(run.terms) for lab, participant in run.labs.items()}
    for lab, other in itertools.permutations("abc", 2):
        with pytest.raises(ProtocolError, match="altered"):
            run.labs[lab].receive({peer: packets[other] for peer, packets in dealt.items()})

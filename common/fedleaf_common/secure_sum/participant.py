"""A lab's side of one sum. Each step checks what the server relayed, and raises ProtocolError if it is unsound."""

import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from pydantic import Field

from fedleaf_common import identity
from fedleaf_common.arrays import Integers
from fedleaf_common.secure_sum import masks, shamir
from fedleaf_common.secure_sum.terms import Offer, Terms, with_unsound_keys
from fedleaf_common.storage.files import Record

_NONCE = bytes(12)


class ProtocolError(Exception):
    """A step of a sum that a lab refuses to take."""


def _fresh() -> bytes:
    return secrets.token_bytes(shamir.SECRET_BYTES)


class Participant(Record, frozen=False):
    """All of it is secret, and all of it can be stored, so that a restarted lab goes on with the same sum.

    `keys` holds the peers' public identity keys. A step may be repeated with the same input, except `contribute`:
    two values under one mask would give away their difference.
    """

    lab: str
    run: str
    sum_id: str
    keys: dict[str, str]
    channel_secret: bytes = Field(default_factory=_fresh)
    mask_secret: bytes = Field(default_factory=_fresh)
    seed: bytes = Field(default_factory=_fresh)
    offer: Offer | None = None
    terms: Terms | None = None
    dealt: dict[str, bytes] = {}
    held: dict[str, bytes] = {}
    subject: str | None = None
    survivors: tuple[str, ...] | None = None

    def open(
        self, key: identity.PrivateKey, *, weight: int, min_labs: int, circle: Sequence[str], names_classes: bool = True
    ) -> Offer:
        """Make this lab's signed offer of fresh keys."""
        unsigned = Offer(
            lab=self.lab,
            run=self.run,
            sum_id=self.sum_id,
            weight=weight,
            min_labs=min_labs,
            circle=tuple(circle),
            names_classes=names_classes,
            channel_key=masks.public_key(self.channel_secret),
            mask_key=masks.public_key(self.mask_secret),
        )
        self.offer = unsigned.model_copy(update={"signature": identity.sign(key, unsigned.statement)})
        return self.offer

    def share(self, terms: Terms) -> dict[str, bytes]:
        """For each lab, this one included, a sealed packet with its shares of this lab's seed and mask key."""
        if self.terms is None:
            self._check(terms)
            sizes = {"threshold": terms.threshold, "count": len(terms.offers)}
            shares = zip(shamir.split(self.seed, **sizes), shamir.split(self.mask_secret, **sizes), strict=True)
            self.dealt = {
                peer: self._cipher(terms, self.lab, peer).encrypt(_NONCE, b"".join(pair), None)
                for peer, pair in zip(terms.offers, shares, strict=True)
            }
            self.terms = terms
        _require(terms.digest == self.terms.digest, "the terms changed during a sum")
        return self.dealt

    def receive(self, packets: Mapping[str, bytes]) -> Terms:
        """Open a packet from every lab, which proves that all of them saw the same terms."""
        terms = self._agreed()
        _require(self.subject is None, "a second value was asked for under the same masks")
        try:
            self.held = {p: self._cipher(terms, p, self.lab).decrypt(_NONCE, packets[p], None) for p in terms.offers}
        except (KeyError, InvalidTag) as error:
            raise ProtocolError("a peer's shares are missing or were altered") from error
        return terms

    def contribute(self, arrays: Mapping[str, Integers], subject: str) -> dict[str, Integers]:
        """Mask the arrays that the terms ask of this lab. Labs that saw different requests get no usable sum."""
        terms = self._agreed()
        _require(bool(self.held) and self.subject is None, "a value was asked for out of turn")
        asked = [*(name for name, labs in terms.groups.items() if self.lab in labs), *terms.counts]
        _require(set(asked) <= arrays.keys(), "the terms count on a value that this lab does not have")
        self.subject = subject
        circle = terms.circle_of(self.lab)
        context = (terms.digest, subject)
        pairs = {p: masks.agree(self.mask_secret, offer.mask_key) for p, offer in terms.offers.items() if p != self.lab}
        mates = {p: masks.agree(self.channel_secret, terms.offers[p].channel_key) for p in circle if p != self.lab}
        masked = {}
        for name in asked:
            is_count = name in terms.counts
            masked[name] = array = np.zeros_like(arrays[name]) if is_count and not circle else arrays[name].copy()
            masks.apply(array, masks.derive(self.seed, "own", *context, name), add=True)
            for peer in pairs.keys() & set(terms.adding_to(name)):
                masks.apply_between(array, pairs[peer], self.lab, peer, "pair", *context, name)
            for peer in mates if is_count else ():
                masks.apply_between(array, mates[peer], self.lab, peer, "circle", *context, name)
        return masked

    def confirm(self, key: identity.PrivateKey, survivors: Sequence[str]) -> bytes:
        """Sign the list of the labs whose values are in the sum."""
        return identity.sign(key, self._settle(survivors))

    def unmask(self, survivors: Sequence[str], signatures: Mapping[str, bytes]) -> dict[str, bytes]:
        """This lab's share of each survivor's seed, and of each other lab's mask key."""
        statement = self._settle(survivors)
        signers = [p for p in survivors if identity.verifies(self.keys[p], statement, signatures.get(p, b""))]
        _require(self._agreed().confirmed(survivors, signers), "too few labs confirmed who is in the sum")
        cut = shamir.SHARE_BYTES
        return {peer: pair[:cut] if peer in survivors else pair[cut:] for peer, pair in self.held.items()}

    def _check(self, terms: Terms) -> None:
        _require(terms.offers.get(self.lab) == self.offer and self.offer is not None, "this lab's offer was altered")
        for peer, offer in terms.offers.items():
            signed = identity.verifies(self.keys.get(peer, ""), offer.statement, offer.signature)
            _require(signed and (offer.lab, offer.sum_id) == (peer, self.sum_id), "an offer lacks a trusted signature")
            _require(offer.run == self.run, "a peer was given other settings")
        _require(len({self.keys[peer] for peer in terms.offers}) == len(terms.offers), "two labs have the same key")
        _require(not with_unsound_keys(terms.offers), "an offer has a key that is repeated or unusable")
        _require(terms.allows(terms.offers), "the sum is over too few labs")
        for circle in terms.circles:
            known = terms.offers.keys() >= set(circle)
            _require(known and len(set(circle)) >= terms.floor, "a circle has too few labs")
            _require(len(set(circle)) == len(circle), "a circle names a lab twice")
            _require(all(terms.circle_of(peer) == circle for peer in circle), "two circles overlap")
            _require(all(terms.offers[p].circle in ((), circle) for p in circle), "a lab was moved to another circle")

    def _settle(self, survivors: Sequence[str]) -> bytes:
        """Bind this lab to one list of survivors, and return the statement of it."""
        terms = self._agreed()
        listed = tuple(sorted(survivors))
        _require(self.subject is not None and self.lab in listed, "this lab is not in the sum")
        _require(terms.allows(listed), "the sum is over too few labs")
        _require(self.survivors in (None, listed), "the same sum was asked for over other labs")
        self.survivors = listed
        return terms.statement(str(self.subject), listed)

    def _agreed(self) -> Terms:
        if self.terms is None:
            raise ProtocolError("a step came out of turn")
        return self.terms

    def _cipher(self, terms: Terms, sender: str, receiver: str) -> ChaCha20Poly1305:
        peer = receiver if sender == self.lab else sender
        shared = masks.agree(self.channel_secret, terms.offers[peer].channel_key)
        return ChaCha20Poly1305(masks.derive(shared, "packet", terms.digest, sender, receiver))


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ProtocolError(problem)

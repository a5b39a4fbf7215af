"""The server's side of one sum: taking the masks off a total."""

from collections.abc import Collection, Mapping

from fedleaf_common.arrays import Integers
from fedleaf_common.secure_sum import masks, shamir
from fedleaf_common.secure_sum.terms import Terms


def unmask(
    totals: Mapping[str, Integers],
    terms: Terms,
    subject: str,
    survivors: Collection[str],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> None:
    """Turn the survivors' masked totals into plain ones, in place. `revealed` holds each answering lab's shares."""
    context = (terms.digest, subject)
    holders = sorted(revealed)[: terms.threshold]
    for lab in terms.offers:
        secret = shamir.combine({terms.point(holder): revealed[holder][lab] for holder in holders})
        totals_with_lab = {name: total for name, total in totals.items() if lab in terms.adding_to(name)}
        if lab in survivors:
            for name, total in totals_with_lab.items():
                masks.apply(total, masks.derive(secret, "own", *context, name), add=False)
            continue
        for peer in survivors:
            pair = masks.agree(secret, terms.offers[peer].mask_key)
            for name, total in totals_with_lab.items():
                if peer in terms.adding_to(name):
                    masks.apply_between(total, pair, lab, peer, "pair", *context, name)

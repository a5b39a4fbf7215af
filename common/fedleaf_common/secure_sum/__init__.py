"""Secure aggregation by double masking, in its form for an active adversary (Bonawitz et al., CCS 2017).

1. Open: each lab signs an Offer of two fresh X25519 keys.
2. Share: each lab deals Shamir shares of its mask key and of its own seed to the others, encrypted end to end.
3. Contribute: each lab adds a mask from its seed, and a mask for each peer that the peer subtracts.
4. Confirm: the labs sign the list of those whose contribution arrived, so that all act on the same list.
5. Unmask: each lab reveals its share of a survivor's seed, or of a dropped lab's mask key, and never both.

`participant` is a lab's side, and `recovery` the server's. Neither touches a file or the network.
"""

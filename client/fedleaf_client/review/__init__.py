"""`fedleaf review`: finding wrong labels, and labelling new photos, on a local page."""

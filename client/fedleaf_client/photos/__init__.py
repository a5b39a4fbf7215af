"""Finding, decoding and splitting photos. Nothing here writes to a photo folder."""

"""Class names: their anchors, their Bloom filter, and the agreed list."""

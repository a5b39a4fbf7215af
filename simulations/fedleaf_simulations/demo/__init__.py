"""`fedleaf demo`, and the generated leaves that it trains on."""

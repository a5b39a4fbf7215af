"""Where a simulation's labs run: in this process, or on Ray."""

"""A lab between real machines: its home, its policy, and the agent that talks to the server."""

"""The commands. Each parses its options, calls the library and prints the result."""

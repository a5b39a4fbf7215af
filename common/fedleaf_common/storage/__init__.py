"""Stored files with versions and checksums, and tables as spreadsheets save them."""

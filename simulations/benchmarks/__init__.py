"""The scripts behind docs/benchmarks.md. They need real photos, and are not in the wheel."""

"""Many labs on one machine: the in-process federation, the demo and the benchmarks."""

import fedleaf_common  # noqa: F401  (switches off outside contacts before any library loads)

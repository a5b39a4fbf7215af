"""The coordinator: rounds, strategies, fusion tuning and checkpoints. It sees no photos, and needs no PyTorch."""

import fedleaf_common  # noqa: F401  (switches off outside contacts before any library loads)

"""All that touches photos: reading, training, export and diagnosis."""

import fedleaf_common  # noqa: F401  (switches off outside contacts before any library loads)

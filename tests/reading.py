"""Reading a lab's folder, and following the advice in a refusal."""

import textwrap
from collections import Counter

import pytest

from fedleaf_client.data.dataset import grouped, read_dataset
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress


def read(path, **options):
    return grouped([read_dataset(path, Progress(), **options)])[0]


def counts(path):
    lab = read(path)
    return dict(Counter(f"{photo.side}/{lab.classes[photo.label].label}" for photo in lab.photos))


def refusal(path):
    with pytest.raises(FedleafError) as refused:
        read(path)
    return str(refused.value)


def followed(folder, result=counts):
    """The result of each reading that a refusal offers, with its lines as the lab.toml."""
    results = []
    for choice in refusal(folder).split("\n\n")[1:]:
        (folder / "lab.toml").write_text(textwrap.dedent(choice.partition("\n")[2]), encoding="utf-8")
        results.append(result(folder))
        (folder / "lab.toml").unlink()
    return results

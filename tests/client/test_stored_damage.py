"""Changed bytes that still parse."""

import numpy as np
import pytest

from fedleaf_client.data import scanning, snapshot
from fedleaf_common.errors import FedleafError
from support import put


def test_a_changed_digit_in_a_list_of_trained_photos_is_named(tmp_path):
    snapshot.save_trained(tmp_path, {"1234"})
    path = tmp_path / snapshot.TRAINED_FILE
    path.write_text(path.read_text().replace("1234", "1235"))
    with pytest.raises(FedleafError, match="is damaged"):
        snapshot.load_trained(tmp_path)


@pytest.mark.parametrize("damaged", [slice(-200, -100), slice(20, 60)], ids=["finding", "header"])
def test_zeroed_bytes_among_remembered_findings_change_nothing(tmp_path, monkeypatch, damaged):
    monkeypatch.setenv("FEDLEAF_CACHE", str(tmp_path / "cache"))
    photos = [put(tmp_path / "lab" / "leaf.png")]
    expected = scanning.survey(tmp_path / "lab", photos, lambda: None)
    (store,) = tmp_path.glob("cache/photos/*.npy")
    content = np.fromfile(store, np.uint8)
    content[damaged] = 0
    content.tofile(store)
    assert scanning.survey(tmp_path / "lab", photos, lambda: None).tobytes() == expected.tobytes()

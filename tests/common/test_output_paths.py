import pytest

from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import output_paths


def test_an_output_among_the_photos_is_refused_even_through_a_link(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    (tmp_path / "link").symlink_to(photos)
    for out in (photos, photos / "run", tmp_path / "link" / "run"):
        with pytest.raises(FedleafError, match=r"lies inside the photo folder.*--home"):
            output_paths.require_outside(out, [tmp_path / "other", photos], "--home")
    assert not output_paths.is_inside(tmp_path / "photos-run", photos)


def test_only_a_marked_file_may_be_replaced(tmp_path):
    (tmp_path / "ours").write_bytes(b"head MARK tail")
    (tmp_path / "theirs").write_bytes(bytes(5000) + b"MARK")
    for name in ("ours", "new"):
        output_paths.require_own_file(tmp_path / name, b"MARK", "preview", "Give another.")
    for path in (tmp_path / "theirs", tmp_path):
        with pytest.raises(FedleafError, match=r"is no preview\. Give another"):
            output_paths.require_own_file(path, b"MARK", "preview", "Give another.")


def test_a_folder_with_other_things_is_refused_unless_it_is_ours(tmp_path):
    first_file = tmp_path / "run.json"
    output_paths.require_own_folder(first_file, "run", "Give another.")
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FedleafError, match="already holds something that is no run"):
        output_paths.require_own_folder(first_file, "run", "Give another.")
    first_file.touch()
    output_paths.require_own_folder(first_file, "run", "Give another.")

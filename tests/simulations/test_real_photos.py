import shutil

import fedleaf
from support import run


def test_the_default_recipe_takes_real_photos_to_a_model_that_repeats_the_reported_figures(leaves, tmp_path):
    site = tmp_path / "beans"
    for folder in sorted((leaves / "beans").iterdir()):
        for side, photos in (("train", slice(16)), ("test", slice(16, 26))):
            (site / side / folder.name).mkdir(parents=True)
            for photo in sorted(folder.iterdir())[photos]:
                shutil.copy(photo, site / side / folder.name)
    results = run([site], tmp_path / "run", None, rounds=3, labs_per_site=2, alone=False)
    assert list(results.labs) == ["beans-1", "beans-2"]
    measured = fedleaf.evaluate(fedleaf.load(tmp_path / "run" / "labs" / "beans-1" / "model.onnx"), site)
    assert measured.confusion == results.labs["beans-1"].test.federated.confusion
    assert all(sum(column) for column in zip(*measured.confusion, strict=True)), "every class is answered"

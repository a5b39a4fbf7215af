"""The script that made the archives beside it: small runs, as each release stored them.

Run it with a release on the path, as `python make_released.py VERSION`. The photos are seeded noise, which the tests
draw again. The backbone's weights are seeded too, and only a few channels of each layer are alive, so that whole models
and checkpoints compress to kilobytes. The keys and tokens in the archives are test keys, and guard nothing.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
from PIL import Image

BACKBONE = "test_resnet.r160_in1k"
LABS = ("north", "south")
TINTS = {"healthy": (0, 120, 0), "rust": (120, 0, 0)}
ROUNDS = 4
STOPPED_AFTER = 2
OPTIONS = ("--recipe", "recipe.toml", "--weights", "weights", "--rounds", str(ROUNDS))
LAB_OPTIONS = ("--weights", "weights", "--allow-two-labs", "--no-alone")

_ALIVE = 4
_PER_CLASS = 15
_PORT = 28443
_LEFT_OUT = shutil.ignore_patterns("cache", "link", "masked-answer.safetensors")
"""What fedleaf makes again by itself, and masked values, which do not compress and which no later protocol reads."""


def draw_photos(root):
    """Write root/lab/class/N.bmp. Neither this generator nor this format differs between machines."""
    rng = np.random.RandomState(0)
    for lab in LABS:
        for label, tint in TINTS.items():
            (root / lab / label).mkdir(parents=True)
            for number in range(_PER_CLASS):
                pixels = rng.randint(130, size=(32, 32, 3), dtype=np.uint8) + np.uint8(tint)
                Image.fromarray(pixels).save(root / lab / label / f"{number}.bmp")


def _write_backbone():
    import safetensors.torch
    import timm
    import torch

    rng = np.random.RandomState(0)
    weights = timm.create_model(BACKBONE).state_dict()
    for name, weight in weights.items():
        if weight.ndim > 1:
            alive = weight.zero_()[:_ALIVE, :_ALIVE]
            alive += torch.from_numpy(rng.normal(0, 0.05, alive.shape))
            if weight.ndim == 4:  # Each channel passes itself on, so that the photo's colour reaches the end.
                alive[..., weight.shape[2] // 2, weight.shape[3] // 2] += torch.eye(*alive.shape[:2])
        elif name.endswith(".weight"):
            weight.fill_(1)
        elif name.endswith(".bias"):
            weight.zero_()
    Path("weights").mkdir()
    safetensors.torch.save_file(weights, f"weights/{BACKBONE}.safetensors")
    member = f'[[members]]\nbackbone = "{BACKBONE}"\nsize = 32\n'
    Path("recipe.toml").write_text(f"{member}[training]\nprojection_learning_rate = 0.01\n")


def _command(*arguments):
    return [sys.executable, "-m", "fedleaf", *map(str, arguments)]


def _record_answers(model, out):
    Path(out).write_bytes(subprocess.check_output(_command("predict", model, "photos/north/rust", "--json")))


def _simulate():
    """One run, and a copy of it as a crash in the middle would have left it."""
    from fedleaf import main
    from fedleaf_server.checkpoint import Checkpoint

    save = Checkpoint.save

    def save_and_copy(checkpoint, folder):
        save(checkpoint, folder)
        if len(checkpoint.history.rounds) == STOPPED_AFTER and not Path("stopped").exists():
            shutil.copytree("running", "stopped", ignore=_LEFT_OUT)

    Checkpoint.save = save_and_copy
    sys.argv = ["fedleaf", "simulate", *(f"photos/{lab}" for lab in LABS), "--out", "running", *OPTIONS]
    try:
        main.main()
    except SystemExit as ended:
        if ended.code:
            raise
    Path("running").rename("finished")
    _record_answers("finished/labs/north/model.onnx", "answers.json")


def _deploy():
    """A server's folder with its invites and the labs' homes, stopped in the middle of a run, and again at its end."""
    from fedleaf_server.checkpoint import Checkpoint
    from fedleaf_server.deployment import certificates, folder

    # The certificates and invites must hold whenever the tests run.
    certificates._BACKDATED = timedelta(days=10 * 365)
    folder.timedelta = lambda days: timedelta(days=30 * 365)
    server = folder.ServerFolder(Path("site/server"))
    server.create("127.0.0.1", _PORT)
    for lab in (*LABS, "late"):
        server.invite(lab, Path(f"site/{lab}.invite"), days=1)

    def start():
        commands = [_command("server", "start", server.path, "--labs", 2, "--recipe", "recipe.toml", *OPTIONS[-2:])]
        for lab in LABS:
            places = ("--photos", f"photos/{lab}", "--home", f"site/{lab}-home")
            commands.append(_command("client", "join", f"site/{lab}.invite", *places, *LAB_OPTIONS))
        return [subprocess.Popen(command, stdin=subprocess.DEVNULL) for command in commands]

    run = server.runs / "001"
    processes = start()
    while not (run / "run.json").exists() or len(Checkpoint.load(run).history.rounds) < STOPPED_AFTER:
        if any(process.poll() is not None for process in processes):
            sys.exit("The server or a lab ended early.")
        time.sleep(0.005)
    for process in processes:
        process.kill()
        process.wait()
    shutil.copytree("site", "stopped-site", ignore=_LEFT_OUT)
    if any([process.wait() for process in start()]):  # noqa: C419  Each must be waited for.
        sys.exit("The server or a lab failed.")
    shutil.copytree("site", "finished-site", ignore=_LEFT_OUT)
    shutil.rmtree("site")


def _without_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def _make(version, archive):
    draw_photos(Path("photos"))
    _write_backbone()
    _simulate()
    if version != "0.1.0":  # It had no server.
        _deploy()
    shutil.rmtree("photos")
    for report in Path().rglob("report.html"):  # Their charts are most of the bytes, and nothing reads them back.
        report.write_text("<!doctype html>")
    with tarfile.open(archive, "w:xz", preset=9) as packed:
        for path in sorted(Path().iterdir()):
            packed.add(path, filter=_without_owner)


if __name__ == "__main__":
    (release,) = sys.argv[1:]
    target = Path(__file__).resolve().with_name(f"{release}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _make(release, target)

"""The commands in deploy/, run without Docker or systemd: each container's paths become folders here."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

import fedleaf
from processes import Site, free_port
from support import CLASSES, make_lab

DEPLOY = Path(__file__).parents[2] / "deploy"
PROGRAM = str(Path(sys.executable).with_name("fedleaf"))
LABS = ("north", "south", "east")
DEPENDENCIES = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["dependencies"]


def moved(words, places):
    pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    return [re.sub(rf"(?<!\w)(?:{pattern})", lambda match: str(places[match[0]]), word) for word in words]


def compose_services(root, **variables):
    text = (DEPLOY / "compose.yaml").read_text()
    text = re.sub(r"\$\{(\w+):-[^}]*\}", lambda match: str(variables[match[1]]), text).replace("$$", "$")
    text = text.replace("--host server --port 8443", f"--host 127.0.0.1 --port {free_port()}")
    compose, commands = yaml.safe_load(text), {}
    for name, service in compose["services"].items():
        mounts = dict(volume.split(":")[1::-1] for volume in service["volumes"] if isinstance(volume, str))
        assert all(source in compose["volumes"] for source in mounts.values())
        for folder in (volume for volume in service["volumes"] if isinstance(volume, dict)):
            assert (folder["type"], folder["read_only"], folder["bind"]["create_host_path"]) == ("bind", True, False)
            mounts[folder["target"]] = folder["source"]
        assert all(target in (DEPLOY / "Dockerfile").read_text() for target in mounts.keys() - {"/photos"})
        places = {target: root / source for target, source in mounts.items()} | {"fedleaf ": f"{PROGRAM} "}
        places |= {"/invites/$lab": f"{root}/${{lab}}-invite"}
        commands[name] = [*service.get("entrypoint", [PROGRAM]), *moved(service["command"], places)]
    return commands


def exec_start(unit, places):
    words = shlex.split(re.search("^ExecStart=(.*)$", (DEPLOY / unit).read_text(), re.M)[1])
    return moved(words, places | {"/opt/fedleaf/bin/fedleaf": PROGRAM})


def test_diagnosis_alone_has_the_projects_own_bounds():
    listed = {line for line in (DEPLOY / "diagnosis.txt").read_text().splitlines() if not line.startswith("#")}
    assert set() < listed <= set(DEPENDENCIES)


def test_the_image_installs_every_dependency_before_it_copies_the_code():
    before_code = (DEPLOY / "Dockerfile").read_text().partition("COPY . ")[0]
    words = shlex.split(re.search("^RUN python (.*) > ", before_code, re.M)[1])
    listing = subprocess.run(
        [sys.executable, *moved(words, {"/source": DEPLOY.parent})], capture_output=True, text=True
    )
    assert listing.stdout.splitlines() == DEPENDENCIES
    assert before_code.index("/whl/cpu") < before_code.index("-r /source/requirements.txt")


@pytest.mark.slow
def test_the_compose_commands_run_a_federation_and_the_units_take_it_over(tmp_path, recipe):
    for lab in LABS:
        make_lab(tmp_path / "photos" / lab, CLASSES[:2], train=5, test=2)
    services = compose_services(tmp_path, PHOTOS=tmp_path / "photos", PHOTOS_UID=1000, ROUNDS=1, RECIPE=recipe)
    with Site(tmp_path) as site:
        site.spawn(services["setup"]).ends()
        invite = (tmp_path / "north-invite" / "invite").read_text()
        site.spawn(services["setup"]).ends()
        assert (tmp_path / "north-invite" / "invite").read_text() == invite
        running = [site.spawn(services[name]) for name in ("server", "south", "east")]
        shutil.copytree(tmp_path / "north-invite", tmp_path / "north")
        places = {"/var/lib/fedleaf": tmp_path / "north", "/srv/photos": tmp_path / "photos" / "north"}
        running.append(site.spawn(exec_start("fedleaf-lab.service", places)))
        for process in running:
            process.ends()
        server_unit = exec_start("fedleaf-server.service", {"/var/lib/fedleaf": tmp_path / "server"})
        assert "already complete" in site.spawn(server_unit).ends()
    for lab in LABS:
        assert len(fedleaf.load(tmp_path / lab / "home" / "model.onnx").labels) == 2

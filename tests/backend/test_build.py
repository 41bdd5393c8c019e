import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from neuron_hf.backend.emulator import build

FORK = multiprocessing.get_context("fork")


def test_ranks_that_start_together_build_once(tmp_path):
    def slow_build(output):
        with (tmp_path / "builds").open("a") as log:
            log.write("x")
        output.write_text("half")
        time.sleep(0.2)
        output.write_text("whole")

    def rank():
        build.build_once(library, slow_build)
        assert library.read_text() == "whole"

    library = tmp_path / "cache" / "core.so"
    ranks = [FORK.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert [process.exitcode for process in ranks] == [0] * 3 and (tmp_path / "builds").read_text() == "x"


def test_a_killed_build_leaves_nothing_in_the_way(tmp_path):
    def dying_build(output):
        output.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    library = tmp_path / "core.so"
    killed = FORK.Process(target=build.build_once, args=(library, dying_build))
    killed.start()
    killed.join(60)
    assert killed.exitcode == -signal.SIGKILL and not library.exists()
    build.build_once(library, lambda output: output.write_text("whole"))
    assert library.read_text() == "whole" and not list(tmp_path.glob("*.partial"))


def test_the_key_follows_the_source_and_torch(tmp_path, monkeypatch):
    paths = [build.library_path()]
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    assert build.library_path() == paths[0]
    (build.SOURCES / "memory.h").write_text("changed")
    paths.append(build.library_path())
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    assert len({*paths, build.library_path()}) == 3


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"PATH": "", "CXX": ""}, r"apt install g\+\+"),
        ({"CXX": "false"}, r"needs a C\+\+20 compiler"),
        ({"XDG_CACHE_HOME": os.devnull}, "writable folder"),
    ],
)
def test_a_build_that_cannot_run_says_what_to_do(variables, advice, tmp_path, monkeypatch):
    for name, value in ({"XDG_CACHE_HOME": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(build.BuildError, match=advice):
        build.load()


def test_the_first_import_builds_the_device(tmp_path):
    script = "import torch; print((torch.ones(2, device='neuron') * 2).sum().item())"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=900
    )
    assert result.stdout == "4.0\n" and "building the Neuron emulator" in result.stderr

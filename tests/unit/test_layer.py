"""A run's own layer over the shared environment, with the real uv and pip."""

import os
import subprocess

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.environments import uv
from ansible_collections.muster.cluster.plugins.module_utils.environments.layer import Layer
from support import ROOT
from support.packages import wheel

SHOW = "import alpha, beta; print(beta.__version__)"


class Job:
    def __init__(self, node, folder, pip_wheels):
        wheel(node.wheels, "alpha", code="def main():\n import beta; print(beta.__version__)", script="show")
        wheel(node.wheels, "gamma", requires=["alpha"])
        node.build(venv_packages=["alpha", "beta<2"])
        self.node, self.folder, self.library = node, folder, folder / "lib"
        self.library.mkdir()
        (self.library / "muster_node").symlink_to(ROOT / "plugins/module_utils")
        self.layer = Layer(folder / "run/env", node.env)
        self.layer.create(self.library)
        self.env = os.environ | {
            "VIRTUAL_ENV": str(self.layer.folder),
            "MUSTER_SHARED_ENV": str(node.env),
            "PATH": f"{self.layer.tools}/bin:{self.layer.folder}/bin:{os.defpath}",
            "PYTHONPATH": str(ROOT / "training_library/hooks"),
            "PIP_FIND_LINKS": f"{node.wheels.as_uri()} {pip_wheels}",
            "UV_FIND_LINKS": node.wheels.as_uri(),
            "UV_DEFAULT_INDEX": node.wheels.as_uri(),
            "UV_CACHE_DIR": str(folder / "cache"),
        }

    def run(self, line):
        return subprocess.check_output(["bash", "-ec", line], env=self.env, cwd=self.folder, text=True).split()

    def shared_files(self):
        files = (path for path in self.node.env.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path: path.read_bytes() for path in files if not path.is_symlink()}


@pytest.fixture(scope="module")
def pip_wheels(wheelhouse):
    return wheelhouse("pip")


@pytest.fixture
def job(pip_wheels, building_node, tmp_path):
    made = Job(building_node, tmp_path, pip_wheels)
    before = made.shared_files()
    yield made
    assert made.shared_files() == before


def test_a_job_that_installs_nothing_runs_the_shared_python(job):
    line = "python -c 'import sys; print(sys.prefix)'; show; ls $VIRTUAL_ENV/lib/*/site-packages/beta/*.py | wc -l"
    assert job.run(line) == [str(job.node.env), "1.0", "1"]
    assert job.run("python -m pip freeze") == ["alpha==1.0", "beta==1.0"]
    assert not job.layer.is_filled


@pytest.mark.parametrize(
    "installer",
    [
        "uv pip install",
        "uv pip install --system",
        'uv pip install --python "$(python -c "import sys; print(sys.executable)")"',
        f"home/tools/uv-{uv.VERSION}/uv pip install",
        "PYTHONPATH= python3 -m pip install",
    ],
)
def test_an_upgrade_reaches_python_and_the_scripts_even_if_the_shell_has_used_them(job, installer):
    assert job.run(f"show; python -c '{SHOW}'; {installer} -q beta==2.0; show; python -c '{SHOW}'") == [
        *("1.0", "1.0", "2.0", "2.0")
    ]


def test_installers_see_the_shared_packages_and_can_remove_them(job):
    wheel(job.node.wheels, "alpha", "2.0")
    line = "uv pip install -q gamma; python -m pip uninstall -qy beta; pip list --format=freeze --exclude pip"
    assert job.run(line) == ["alpha==1.0", "gamma==1.0"]


def test_a_running_process_imports_what_it_has_installed(job):
    code = "import subprocess, sys; subprocess.check_call([sys.executable, *'-m pip install -q gamma'.split()])"
    assert job.run(f'python -c "{code}; import gamma; print(gamma.__version__)"') == ["1.0"]


def test_an_environment_that_the_job_makes_is_left_to_it(job):
    line = """printf '[project]\\nname = "x"\\nversion = "1"' > pyproject.toml; uv venv -q; source .venv/bin/activate
        uv pip install -q beta; pip install -q --no-deps gamma; ls .venv/lib/*/site-packages | grep dist-info
        deactivate; show"""
    assert job.run(line) == ["beta-2.0.dist-info", "gamma-1.0.dist-info", "1.0"]


PROJECT = """printf '[project]\\nname = "x"\\nversion = "1"\\ndependencies = ["beta==2.0"]' > pyproject.toml"""


def test_uv_sync_fills_the_environment_that_uv_venv_has_made(job):
    line = f"{PROJECT}; uv venv -q; uv sync -q; show; .venv/bin/python -c 'import beta; print(beta.__version__)'"
    assert job.run(line) == ["1.0", "2.0"]


def test_uv_run_keeps_the_run_s_python_whatever_the_project_pins(job):
    job.env["UV_PYTHON_DOWNLOADS"] = "never"
    assert job.run(f"{PROJECT}; echo 3.99 > .python-version; uv run -q show; show") == ["2.0", "2.0"]


def test_a_package_that_is_copied_first_can_be_patched_for_one_run(job):
    line = """uv pip install -q --reinstall --no-deps --link-mode=copy beta==1.0
        echo '__version__ = "patched"' >> $(python -c 'import beta; print(beta.__file__)'); show"""
    assert job.run(line) == ["patched"]


def test_ranks_may_install_at_once_and_the_next_run_starts_afresh(job):
    # Each rank has a file, since an unbuffered print writes its text and its newline apart.
    line = "for i in 1 2 3 4; do (uv pip install -q beta==2.0; show) >rank-$i & done; wait; cat rank-?"
    assert job.run(line) == ["2.0"] * 4
    job.layer.remove()
    job.layer.create(job.library)
    assert job.run("show") == ["1.0"]

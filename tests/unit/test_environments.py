"""Environments as a node builds them, with the real uv and tiny wheels."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.common.home import READY
from ansible_collections.muster.cluster.plugins.module_utils.environments import indexes, uv
from support import require
from support.packages import Site, index_of, wheel
from support.workloads import commit, git

PASSWORD = "p@ss w0rd"
LOGIN = "me:p%40ss%20w0rd"

TORCH = "import types; version = types.SimpleNamespace(cuda=None)"


@pytest.fixture
def node(building_node):
    return building_node


def test_only_what_a_launch_imports_is_byte_compiled(node):
    wheel(node.wheels, "torch", code=TORCH)
    node.build(venv_packages=["torch", "alpha"])
    assert {path.parts[-3] for path in node.env.glob("lib/*/site-packages/*/__pycache__/*.pyc")} == {"torch"}


def test_an_environment_is_built_once(node):
    assert node.build(venv_packages=["alpha"])
    assert (node.home.caches / "uv").is_dir()
    wheel(node.wheels, "beta", "3.0")
    assert not node.build(venv_packages=["alpha"])
    code = "import beta; print(beta.__version__)"
    assert subprocess.check_output([node.env / "bin/python", "-c", code], text=True) == "2.0\n"


def test_an_empty_environment_has_a_python(node):
    node.build(venv_packages=[])
    assert subprocess.check_output([node.env / "bin/python", "-c", "import sys; print(sys.prefix)"], text=True) == (
        f"{node.env}\n"
    )


def test_a_half_built_environment_is_built_again(node):
    node.build(venv_packages=["beta"])
    (node.env / READY).unlink()
    (node.env / "debris").touch()
    assert node.build(venv_packages=["beta"])
    assert not (node.env / "debris").exists()


def test_of_nodes_that_share_a_home_one_builds(node):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: node.build(venv_packages=["alpha"]), range(4))) == [False] * 3 + [True]


def test_a_requirements_file_brings_constraints_and_a_wheel_from_the_controller(node, tmp_path):
    wheel(tmp_path / "project/vendor", "gamma")
    (tmp_path / "project/pins.txt").write_text("beta<2\n")
    (tmp_path / "project/r.txt").write_text("-c pins.txt\nalpha\n./vendor/gamma-1.0-py3-none-any.whl\n")
    node.build(venv_requirements="project/r.txt")
    assert node.packages == ["alpha==1.0", "beta==1.0", "gamma==1.0"]


def test_a_pyproject_gives_its_dependencies_and_not_itself(node, tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "mine"\ndynamic = ["version"]\nreadme = "README.md"\nrequires-python = ">=3.9"\n'
        'dependencies = ["alpha"]\n[tool.uv]\nconstraint-dependencies = ["beta<2"]\n'
    )
    node.build(venv_requirements="pyproject.toml")
    assert node.packages == ["alpha==1.0", "beta==1.0"]


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"venv_packages": ["alpha", "beta>5"]}, r"could not install(.|\n)*beta>5"),
        ({"venv_packages": [], "venv_python": "3.99"}, r"no Python 3.99 \(from venv_python, or else the project\)"),
    ],
)
def test_a_failure_gives_uvs_reason_and_leaves_no_environment(node, variables, reason):
    with pytest.raises(MusterError, match=reason):
        node.build(**variables)
    assert not node.env.exists()


@pytest.mark.parametrize("where", ["pip variable", "uv variables", "pip.conf", "requirements", "pyproject", "url"])
def test_a_login_works_and_is_stored_nowhere(node, tmp_path, monkeypatch, where):
    with Site(index_of(tmp_path / "site", wheel(tmp_path, "gamma")), LOGIN) as index:
        url = index.url_with_login
        variables = {"venv_packages": ["gamma"]}
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", node.wheels.as_uri())  # never PyPI
        if where == "pip variable":
            monkeypatch.setenv("PIP_INDEX_URL", f"{url}/simple")
        elif where == "uv variables":
            monkeypatch.setenv("UV_INDEX", f"my-own={index.url}/simple")
            monkeypatch.setenv("UV_INDEX_MY_OWN_USERNAME", "me")
            monkeypatch.setenv("UV_INDEX_MY_OWN_PASSWORD", PASSWORD)
        elif where == "pip.conf":
            (tmp_path / "pip.conf").write_text(f"[install]\nextra_index_url =\n  {url}/simple\n")
            monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        elif where == "requirements":
            (tmp_path / "r.txt").write_text(f"--index-url {url}/simple\ngamma\n")
            variables = {"venv_requirements": "r.txt"}
        elif where == "pyproject":
            text = '[project]\nname = "x"\nversion = "1"\ndependencies = ["gamma"]\n'
            text += f'[[tool.uv.index]]\nurl = "{url}/simple"\n'
            (tmp_path / "pyproject.toml").write_text(text)
            variables = {"venv_requirements": "pyproject.toml"}
        else:
            variables = {"venv_packages": [f"gamma @ {url}/simple/gamma/gamma-1.0-py3-none-any.whl"]}
        node.build(**variables)
    assert node.packages == ["gamma==1.0"]
    assert node.files_holding(PASSWORD, LOGIN) == []


def test_a_refused_login_is_not_shown(node, tmp_path, monkeypatch):
    with Site(tmp_path, "me:other") as index:
        monkeypatch.setenv("UV_DEFAULT_INDEX", index.url.replace("://", "://lone-token@") + "/simple")
        monkeypatch.delenv("PIP_NO_INDEX")
        with pytest.raises(MusterError, match="401") as raised:
            node.build(venv_packages=["gamma"])
    assert "lone-token" not in str(raised.value)


def test_the_controllers_paths_are_dropped_where_they_do_not_exist(tmp_path):
    env = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "yes", "PIP_FIND_LINKS": f"{tmp_path}/gone"}
    controller = indexes.machine_indexes(
        env | {"UV_INDEX": f"own={tmp_path}/gone", "PIP_INDEX_URL": f"{tmp_path}/gone"}
    )
    node = indexes.no_indexes() | {"index": "https://mirror.invalid/simple"}
    assert indexes.merged([indexes.usable_here(controller), node]) == node


def test_uv_and_packages_come_from_an_index_with_a_private_authority(node, tmp_path, monkeypatch, uv_wheel):
    require("openssl")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    script = f"""
        {new} -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        {new} -subj /CN=index -keyout index.key -out index.crt -CA ca.pem -CAkey ca.key \\
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
        cat index.key index.crt > index.pem
    """
    subprocess.run(["sh", "-ec", script], check=True, capture_output=True)
    (node.home.root / "tools").unlink()
    folder = index_of(tmp_path / "site", uv_wheel, wheel(tmp_path, "gamma"))
    with Site(folder, LOGIN, certificate=tmp_path / "index.pem") as site:
        site.failures_left = 1
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", f"{site.url_with_login}/simple/")
        with pytest.raises(MusterError, match="CERTIFICATE_VERIFY_FAILED"):
            node.build(venv_packages=["gamma"])
        monkeypatch.setenv("PIP_CERT", str(tmp_path / "ca.pem"))
        node.build(venv_packages=["gamma"])
    assert node.packages == ["gamma==1.0"]


def test_a_private_git_repository_gets_credentials_without_exposing_them(node, tmp_path):
    built = wheel(tmp_path / "gamma", "gamma")
    git(built.parent, "init", "--initial-branch=main")
    backend = (
        f"import shutil\ndef build_wheel(to, *_, **__):\n    shutil.copy({built.name!r}, to)\n    return {built.name!r}"
    )
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    commit(built.parent, {"backend.py": backend, "pyproject.toml": project})
    git(built.parent, "update-server-info")
    with Site(tmp_path, LOGIN) as site:
        node.build(venv_packages=[f"gamma @ git+{site.url_with_login}/gamma/.git@main"])
    assert node.packages == ["gamma==1.0"]
    assert node.files_holding(PASSWORD, LOGIN) == []


def test_a_uv_that_is_not_the_published_one_is_refused(tmp_path, uv_wheel):
    (tmp_path / uv_wheel.name).write_bytes(b"cut short")
    place = indexes.no_indexes() | {"find_links": [tmp_path.as_uri()], "no_index": True}
    with pytest.raises(MusterError, match=r"SHA-256(.|\n)*pip download uv=="):
        uv.pinned_uv(tmp_path / "tools", [place])
    assert not list(tmp_path.glob("tools/uv-*"))


def test_a_torch_that_does_not_import_is_refused_even_as_a_dependency(node):
    wheel(node.wheels, "torch", code="raise ImportError('libcudnn.so.9: cannot open')")
    wheel(node.wheels, "trainer", requires=["torch"])
    with pytest.raises(MusterError, match=r"does not import(.|\n)*libcudnn"):
        node.build(venv_packages=["trainer"])

import os
import sys
from pathlib import Path

import pytest

sys.dont_write_bytecode = True  # the real data's folder holds a Python file and may be read-only


@pytest.fixture(scope="session", autouse=True)
def own_record_of_named_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def real():
    folder = Path(os.environ.get("EPSBALL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}")
    return folder


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its exit code, output and error output."""
    from epsball.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def short_suites():
    import toys

    with toys.short_suites():
        yield


@pytest.fixture(autouse=True)
def hub_timeout_that_sockets_accept(request):
    """For the tests that download through timm or transformers, to compare with."""
    if request.node.get_closest_marker("download"):
        from epsball.runtime.downloads import limit_hub_timeout

        limit_hub_timeout()

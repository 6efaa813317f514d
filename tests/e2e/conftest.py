import os

import pytest
from harness import ENVIRONMENT, HOST_PLUGIN, cuda_plugin


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """GPU checks are remembered for this run of the tests, and not among the user's."""
    ENVIRONMENT["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def own_mpi_folder(tmp_path_factory):
    """An mpirun that ends removes Open MPI's temporary folder, which another worker's may be about to use."""
    ENVIRONMENT["OMPI_MCA_orte_tmpdir_base"] = str(tmp_path_factory.mktemp("mpi"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Both back ends; "cuda" is a real GPU if there is one, and otherwise the simulated one."""
    if request.param == "cuda" and not cuda_plugin().exists():
        pytest.skip("the host build of the CUDA sources needs the CUDA Toolkit's headers")
    return request.param


def pytest_terminal_summary(terminalreporter):
    where = "the simulated GPU" if cuda_plugin() == HOST_PLUGIN else "a real GPU"
    terminalreporter.write_line(f'"cuda" tests use {where}')


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("LOCKSTEP_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}, which LOCKSTEP_TEST_NO_SKIPS forbids"
    return report

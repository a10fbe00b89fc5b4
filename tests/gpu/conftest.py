import pytest
from support.gpu_standins import Host

BUILDS = [
    pytest.param(("", 13), id="plain-13"),
    pytest.param(("address,undefined", 13), id="asan-13", marks=pytest.mark.full),
    pytest.param(("thread", 12), id="tsan-12", marks=pytest.mark.full),
]


@pytest.fixture(params=BUILDS)
def host(request, tmp_path):
    host = Host(tmp_path, *request.param)
    yield host
    host.close()

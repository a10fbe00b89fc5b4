import pytest
from support.gpu_standins import Host


@pytest.fixture(params=[("address,undefined", 13), ("thread", 12)], ids=["asan-13", "tsan-12"])
def host(request, tmp_path):
    host = Host(tmp_path, *request.param)
    yield host
    host.close()

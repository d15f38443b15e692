import socket
from types import SimpleNamespace

import pytest

from tests.plugin.server.shared_server import KEY
from v41.plugin.common.access import Access
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.status import StatusFile
from v41.plugin.launcher.loading_server import LoadingServer


@pytest.fixture
def launcher(tmp_path):
    """The launcher's server, with a key. Its status is whatever the test writes."""
    folder = RunFolder(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        LoadingServer(listener, folder, Access(api_key=KEY, hosts=(), is_loopback=True))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    yield SimpleNamespace(url=url, status=StatusFile(folder.status), stop=folder.ready.touch)
    folder.ready.touch()

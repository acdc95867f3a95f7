import signal

import pytest

OPERATOR_TESTS = ("test_arithmetic", "test_conformance", "test_decoding", "test_onnx_", "test_random_graphs")


def pytest_configure():
    # A shell's background job starts with SIGINT ignored, and the tests of Ctrl-C would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test starts from an empty compile cache of its own."""
    directory = tmp_path / "cache"
    monkeypatch.setenv("TILERY_CACHE", str(directory))
    return directory


@pytest.fixture(autouse=True)
def verify_kernels(request, monkeypatch):
    """In the tests of operators, each kernel of a model is proved to stay in bounds and not to race."""
    if request.path.name.startswith(OPERATOR_TESTS):
        monkeypatch.setenv("TILERY_VERIFY", "1")


@pytest.fixture
def local_ray(tmp_path, monkeypatch):
    """Keeps Ray to this machine. Without a cluster's file, it asks each cloud's metadata service where it is."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Despite its name, this has Ray use the loopback address on Linux too.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

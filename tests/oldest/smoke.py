"""What `make test-oldest` adds to its share of the suite, which covers the same at full length."""

import importlib
import pkgutil

import pipeline


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(pipeline.__path__, "pipeline.")]
    assert "pipeline.flows.ship" in names
    for name in names:
        if not name.endswith("__main__"):
            importlib.import_module(name)


def test_a_flow_runs_on_the_embedded_server(tmp_path, monkeypatch):
    from prefect import flow, task

    from pipeline.flows.server import prefect_server

    monkeypatch.setenv("TUNESHIP_CACHE", str(tmp_path))
    double = task(lambda number: 2 * number, name="double")
    with prefect_server(tmp_path / "log"):
        assert flow(lambda: double.submit(21).result(), name="smoke")() == 42


def test_the_command_line(llama, tuneship):
    assert "quantize" in tuneship("--help").stdout
    assert tuneship("plan", llama, "--gpu", "A10", "--json").json["candidates"]
    assert "bogus" in tuneship("plan", llama, "--bogus", code=2).stderr

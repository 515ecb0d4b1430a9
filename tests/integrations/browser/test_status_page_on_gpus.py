"""The status page's GPU columns, on the stand-in for the driver."""

import os

from playwright.sync_api import expect

from tests.e2e.gpu.scripted_models import on, scripted
from tests.integrations.browser.status_page import figure, row_of, shows


def test_each_model_shows_its_gpus_and_its_memory_on_them(serve, stand_in_libraries, tmp_path_factory, page):
    repository, processes = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("driver") / "processes"
    scripted(repository, "both", on("GPU", 0, 1))
    scripted(repository, "plain", on("CPU"))
    driver = {"LD_LIBRARY_PATH": str(stand_in_libraries), "STAND_IN_PROCESSES": str(processes)}
    driver["STAND_IN_LOG"] = str(processes.with_name("log"))
    server = serve(repository, env=os.environ | driver | {"CUDA_VISIBLE_DEVICES": "2,1"})
    instances = server.get("/v2/models/both/explain").json()["models"][0]["instances"]
    others = "1 1 999999999\n"
    processes.write_text(others + "".join(f"{each['gpu']} {each['pid']} {300 << 20}\n" for each in instances))

    page.goto(f"http://{server.http_address}/ui")
    shows(page, figure(page, "both", "GPU memory"), "600 MiB")
    for place in ("1 on GPU 2", "1 on GPU 1"):  # as nvidia-smi numbers them
        expect(row_of(page, "both")).to_contain_text(place)
    expect(row_of(page, "plain")).to_contain_text("1 on CPU")
    expect(figure(page, "plain", "GPU memory")).to_have_text("\N{EN DASH}")
    expect(figure(page, "plain", "Memory")).to_contain_text("MiB")

"""The status page under a prefix of a real nginx: its keys, the requests that it writes and sends, and outages."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.integrations.browser.status_page import choose, shows
from tests.support.installing import require
from tests.support.repositories import python_model
from tests.support.server import free_ports, wait_for

NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  server {{
    listen 127.0.0.1:{port};
    location /team/models/ {{
      proxy_pass http://{upstream}/;
      proxy_http_version 1.1;
      proxy_buffering off;
      client_max_body_size 64m;
    }}
  }}
}}
"""
# Answers with the shapes and first values of its inputs.
DESCRIBES = """
def describe(request):
    seen = [f"{list(t.shape())}={t.as_numpy().flat[0]}" for t in request.inputs() if t.name() != "ID"]
    return pb_utils.InferenceResponse([pb_utils.Tensor("SEEN", np.array([" ".join(seen)], dtype=object))])

class TritonPythonModel:
    def initialize(self, args):
        self.streams = args["model_name"] == "stream"

    def execute(self, requests):
        if not self.streams:
            return [describe(request) for request in requests]
        for request in requests:
            sender = request.get_response_sender()
            sender.send(describe(request))
            sender.send(describe(request), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
AWKWARD = "it's $(false) `x` 100% é#?"
SEQUENCES = 'sequence_batching { control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: %s } } }'


def tensor(name, datatype, dims, more=""):
    return f"input {{ name: {json.dumps(name, ensure_ascii=False)} data_type: TYPE_{datatype} dims: {dims} {more} }} "


# By name: the config, and what the model sees of the example.
MODELS = {
    AWKWARD: (
        "max_batch_size: 4 "
        + tensor(f'{AWKWARD}"\\', "STRING", [-1])
        + tensor("FLAG", "BOOL", [2])
        + tensor("EXTRA", "INT64", [1], "optional: true"),
        "[1, 1]=b'text' [1, 2]=False",
    ),
    "image": (
        tensor("PIXELS", "FP16", [3, 224, 224]) + tensor("'TAGS'", "STRING", [20]),
        "[3, 224, 224]=0.0 [20]=b'text'",
    ),
    "by_number": (tensor("X", "INT32", [1]) + SEQUENCES % "TYPE_INT32", "[1]=0"),
    "by_string": (tensor("X", "INT32", [1]) + SEQUENCES % "TYPE_STRING", "[1]=0"),
    "stream": (
        tensor("seed", "INT32", [-1, -1], "optional: true")
        + tensor("text_input", "STRING", [1], "optional: true")
        + "model_transaction_policy { decoupled: true }",
        "[1]=b'text'",
    ),
}
SECRETS = {"DESPINA_API_KEY": "sesame", "DESPINA_CALLER": "friend", "DESPINA_READER": "kindly"}


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    require("nginx", "curl")
    repository, folder = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("nginx")
    for name, (config, _) in MODELS.items():
        python_model(repository, name, config + ' output { name: "SEEN" data_type: TYPE_STRING dims: -1 }', DESCRIBES)
    restrictions = ("--http-restricted-api=statistics:reader=kindly", "--http-restricted-api=inference:caller=friend")
    server = serve_for_module(repository, "--api-key=sesame", *restrictions)
    (port,) = free_ports(1)
    (folder / "nginx.conf").write_text(NGINX.format(port=port, upstream=server.http_address))

    def listens():
        assert server.nginx.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as server.nginx:
        try:
            wait_for(listens, "nginx to listen")
            server.root = f"http://127.0.0.1:{port}/team/models/"
            yield server
        finally:
            server.nginx.terminate()


def give(page, header, value):
    expect(page.get_by_label("Value", exact=True)).to_be_visible()
    expect(page.get_by_label("Header")).to_have_value(header)
    page.get_by_label("Value", exact=True).fill(value)
    page.get_by_role("button", name="Continue").click()


def sign_in(page, url):
    assert page.goto(url).status == 401
    give(page, "X-API-Key", "sesame")
    give(page, "reader", "kindly")


def test_it_asks_for_each_secret_and_says_when_one_is_wrong(server, page):
    page.goto(server.root + "ui/")
    expect(page.get_by_role("alert")).to_have_text("The server needs the API key.")
    give(page, "X-API-Key", "barley")
    expect(page.get_by_role("alert")).to_have_text("That API key is wrong. Try again.")
    give(page, "X-API-Key", "sesame")
    expect(page.get_by_role("alert")).to_have_text("The server needs the value of the header reader.")
    assert "by_number" not in page.content()
    give(page, "reader", "kindly")
    expect(page.locator("#models")).to_contain_text("by_number")
    page.reload()
    expect(page.locator("#models")).to_contain_text("by_number")
    assert all(url.startswith(server.root) and "sesame" not in url for url in page.requested)


def test_the_snippets_run_as_they_are_copied(server, page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    sign_in(page, server.root + "ui")
    for name, (_, seen) in MODELS.items():
        choose(page, name)
        expect(page.locator(".snippet pre").last).to_contain_text(quote(name, safe="'()"))
        for language, program in (("curl", "sh"), ("Python", sys.executable)):
            page.get_by_label(f"Copy the {language} request").click()
            code = page.evaluate("navigator.clipboard.readText()")
            assert server.root in code and not any(secret in code for secret in SECRETS.values())
            ran = subprocess.run([program, "-c", code], env=os.environ | SECRETS, capture_output=True, text=True)
            assert (ran.returncode, ran.stdout.count(seen)) == (0, 2 if name == "stream" else 1), ran


def test_trying_a_model_is_an_ordinary_request(server, page):
    sign_in(page, f"{server.root}ui#/{quote(AWKWARD)}")
    answer, send = page.locator("#answer"), page.get_by_role("button", name="Send")
    send.click()
    expect(answer).to_contain_text("403: This API is restricted")
    give(page, "caller", "friend")
    expect(answer).to_contain_text(MODELS[AWKWARD][1])

    words, _, extra = (page.locator("#trial fieldset").nth(position) for position in range(3))
    extra.get_by_role("checkbox").check()
    extra.get_by_label("Values").fill("9007199254740993")
    words.get_by_label("Shape").fill("1, 2")
    for values, expected in (
        ("unquoted", "must be written as in JSON"),
        ('"a", "b", "c"', "400: "),
        ('["<b>a</b>", "b"]', "[1, 2]=b'<b>a</b>' [1, 2]=False [1, 1]=9007199254740993"),
    ):
        words.get_by_label("Values").fill(values)
        page.clock.fast_forward(2000)  # a refresh leaves the form alone
        send.click()
        expect(answer).to_contain_text(expected)

    for name in ("image", "by_string", "stream"):
        choose(page, name)
        expect(page.locator(".snippet pre").first).to_contain_text(name)
        send.click()
        expect(answer).to_contain_text(MODELS[name][1])
        expect(answer.locator(".good")).to_contain_text("200 after")

    seed = page.locator("#trial fieldset").first
    seed.get_by_role("checkbox").check()
    for shape, expected in (("2, 3", "only the last variable dimension of seed"), ("1, 6", "[1, 6]=0")):
        seed.get_by_label("Shape").fill(shape)
        send.click()
        expect(answer).to_contain_text(expected)


def test_it_says_when_the_server_or_the_proxy_is_away(server, page):
    """This one is the last, since it stops both."""
    sign_in(page, server.root + "ui")
    expect(page.locator("#server")).to_contain_text("· serving")
    server.stop()
    shows(page, page.locator("#problem"), "a proxy in front of it says 502 Bad Gateway")
    expect(page.locator("#server")).to_contain_text("not answering · the figures are from")
    server.nginx.terminate()
    shows(page, page.locator("#problem"), "The server does not answer (")

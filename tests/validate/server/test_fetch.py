import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvplan._errors import InputError
from kvplan.validate.server import fetch, observe_server
from tests.server_output import FOLDER, SECRET

INFO = (200, (FOLDER / "server_info.json").read_bytes())
METRICS = (200, (FOLDER / "metrics.txt").read_bytes())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        status, body = self.server.routes.get(self.path, (404, b""))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        with suppress(OSError):
            while body == "trickle" and not self.server.over.wait(0.01):
                self.wfile.write(b" ")
            self.wfile.write(b"" if body == "trickle" else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv(fetch.API_KEY_VARIABLE, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.routes, httpd.asked, httpd.over = {"/server_info": INFO}, [], threading.Event()
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.over.set()
        httpd.shutdown()


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/server_info", "/metrics"])
def test_server_info_and_metrics_are_all_that_is_asked_for(server, ending):
    server.routes |= {"/metrics": METRICS}
    observed = observe_server(server.url + ending)
    assert observed.startup.max_running_requests == 2048
    assert observed.usage["kv_share"] == {0: 0.75}
    assert server.asked == [("/server_info", None), ("/metrics", None)]
    assert SECRET not in repr(observed)


def test_an_old_server_without_metrics(server):
    server.routes = {"/get_server_info": INFO}
    observed = observe_server(server.url)
    assert (observed.startup.max_total_num_tokens, observed.usage) == (491_584, {})


def test_metrics_mounted_as_a_folder(server):
    server.routes |= {"/metrics": (307, b""), "/metrics/": METRICS}
    assert observe_server(server.url).usage["running"] == {0: 48}


def test_the_key_is_sent_and_never_shown(server, monkeypatch):
    monkeypatch.setenv(fetch.API_KEY_VARIABLE, SECRET)
    server.routes = {"/server_info": (401, SECRET.encode())}
    with pytest.raises(InputError, match="KVPLAN_API_KEY") as error:
        observe_server(server.url)
    assert server.asked == [("/server_info", f"Bearer {SECRET}")]
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((302, b""), "Redirects are not followed"),
        ((500, b""), "HTTP 500"),
        ((200, b"<html>"), "did not answer /server_info with SGLang's"),
        ((200, b'{"workers": []}'), "not its router"),
        ((200, b" " * 5000), "more than"),
        ((200, "trickle"), "within 0.5 s"),
    ],
)
def test_a_bad_reply_is_explained(server, monkeypatch, reply, message):
    monkeypatch.setattr(fetch, "_MAX_BYTES", 4096)
    server.routes = {"/server_info": reply}
    with pytest.raises(InputError, match=message):
        observe_server(server.url, timeout_s=0.5 if reply[1] == "trickle" else 10)
    assert len(server.asked) == 1


@pytest.mark.parametrize(
    "url", ["http://me:{secret}@{host}", "http://{host}/?key={secret}", "ftp://{host}/{secret}"]
)
def test_a_url_that_is_refused_is_neither_asked_nor_quoted(server, url):
    with pytest.raises(InputError) as error:
        observe_server(url.format(secret=SECRET, host=server.url.removeprefix("http://")))
    assert SECRET not in str(error.value)
    assert not server.asked

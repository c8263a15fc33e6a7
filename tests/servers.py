"""Real servers on loopback, each in a process that ends with its parent: S3, HTTP with ranges, and a proxy.

The proxy counts what passes, adds a delay, and fails in the ways that stores do.
"""

import asyncio
import json
import logging
import os
import re
import subprocess
import sys
import threading
import urllib.request
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SECRET = "a-dummy-secret-key"
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # for a client that is given none
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class Server:
    def __init__(self, *arguments):
        os.environ.update(OFFLINE)
        command = [sys.executable, __file__, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.url = f"http://127.0.0.1:{int(self.process.stdout.readline())}"

    def stop(self):
        self.process.kill()
        self.process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Proxy(Server):
    def __init__(self, server):
        super().__init__("proxy", server.url)

    def set(self, **settings):
        """Replace the settings, and give the log so far: (method, path, bytes answered) for each request.

        `delay` is in seconds. The next `throttle` downloads get a 503, the next `drop` break off, and with `stall`
        all stop half way. `strip` lists request headers to leave out.
        """
        with urllib.request.urlopen(f"{self.url}/_proxy", json.dumps(settings).encode()) as answer:
            found = json.load(answer)
        self.most_at_once = found["most"]
        return found["log"]

    def downloaded(self, **settings):
        """The bytes of files, listings aside."""
        return sum(size for method, path, size in self.set(**settings) if is_download(method, path))


@contextmanager
def serving(answer):
    """`answer(request)` gives a status, a body and headers. Gives the URL, and the requests so far."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            seen.append((self.path, dict(self.headers)))
            status, body, headers = answer(self)
            if status == 200 and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                first, last = map(int, asked.groups())
                headers = headers | {"Content-Range": f"bytes {first}-{last}/{len(body)}"}
                status, body = 206, body[first : last + 1]
            self.send_response(status)
            for name, value in ({"Content-Length": len(body), "Connection": "close"} | headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_PUT = do_DELETE = do_GET

        def log_message(self, *_): ...

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_): ...

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def is_download(method, path):
    return method == "GET" and "list-type" not in path and not path.endswith("/")


def s3_options(server, **more):
    config = {"retries": {"max_attempts": 0}}  # s3fs's own stay; botocore's would take half a minute to give up
    return {"endpoint_url": server.url, "key": "a-dummy-key", "secret": SECRET, "config_kwargs": config, **more}


def upload(server, folder):
    """The folder's files in a new bucket, whose URL is given."""
    import s3fs

    store, bucket = s3fs.S3FileSystem(**s3_options(server)), uuid.uuid4().hex
    store.mkdir(bucket)
    for path in Path(folder).rglob("*"):
        if path.is_file():
            store.pipe_file(f"{bucket}/data/{path.relative_to(folder).as_posix()}", path.read_bytes())
    return f"s3://{bucket}/data"


def _serve_s3():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app, turn = create_backend_app("s3"), threading.Lock()

    def atomically(environ, start):  # moto checks a condition and writes in two steps, unlike S3
        with turn:
            return list(app(environ, start))

    server = make_server("127.0.0.1", 0, atomically, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()


def _proxy(upstream):
    import aiohttp
    import yarl
    from aiohttp import web

    state = {"settings": {}, "log": [], "now": 0, "most": 0}
    session = aiohttp.ClientSession(auto_decompress=False, skip_auto_headers=["Content-Type"])

    def fails(kind, request):
        if due := state["settings"].get(kind) and is_download(request.method, request.path_qs):
            state["settings"][kind] -= 1
        return due

    async def handle(request):
        if request.path == "/_proxy":
            answer = web.json_response({"log": state["log"], "most": state["most"]})
            state.update(settings=json.loads(await request.read()), log=[], most=0)
            return answer
        body, settings = await request.read(), state["settings"]
        state["now"] += 1
        state["most"] = max(state["most"], state["now"])
        await asyncio.sleep(settings.get("delay", 0))
        state["now"] -= 1
        if fails("throttle", request):
            return web.Response(status=503, text="<Error><Code>SlowDown</Code><Message>Slow</Message></Error>")
        left_out = {"expect", "transfer-encoding", "connection", *settings.get("strip", ())}
        headers = {name: value for name, value in request.headers.items() if name.lower() not in left_out}
        url = yarl.URL(upstream + request.raw_path, encoded=True)
        async with session.request(request.method, url, headers=headers, data=body or None) as found:
            data = await found.read()
        state["log"].append((request.method, request.path_qs, len(data)))
        headers = {name: value for name, value in found.headers.items() if name.lower() not in left_out}
        answer = web.StreamResponse(status=found.status, headers=headers)
        await answer.prepare(request)
        stalls = settings.get("stall") and is_download(request.method, request.path_qs)
        if stalls or fails("drop", request):
            await answer.write(data[: len(data) // 2])
            await asyncio.sleep(600 if stalls else 0)
            request.transport.close()
        else:
            await answer.write(data)
        return answer

    return web.route("*", "/{path:.*}", handle)


async def _serve_http(kind, argument):
    from aiohttp import web

    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
    app = web.Application(client_max_size=2**32)
    app.add_routes([_proxy(argument) if kind == "proxy" else web.static("/", argument, show_index=True)])
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    _serve_s3() if sys.argv[1] == "s3" else asyncio.run(_serve_http(*sys.argv[1:]))

"""Passes requests on to the S3 server, but for those that a test wants refused."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SLOW_DOWN, DENIED, NOT_IMPLEMENTED = (503, "SlowDown"), (403, "AccessDenied"), (501, "NotImplemented")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def reads_a_file(self):
        return self.command == "GET" and "/objects/" in self.path

    @property
    def deletes(self):
        return self.command == "DELETE" or self.path.endswith("?delete")

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        refusal = self.server.refuse(self)
        if not refusal:
            connection = http.client.HTTPConnection("127.0.0.1", self.server.target)
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            status, headers, data = response.status, response.getheaders(), response.read()
            connection.close()
            self.server.passed.append((self.command, self.path))
            refusal = self.server.lose_answer(self)
        if refusal:
            status, headers, data = refusal[0], [], f"<Error><Code>{refusal[1]}</Code></Error>".encode()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_DELETE = handle_request


class Proxy(ThreadingHTTPServer):
    """`refuse(request)` may give a status and a code in place of the server's answer, and `lose_answer` after it."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Handler)
        self.target, self.endpoint, self.passed = target, f"http://127.0.0.1:{self.server_port}", []
        self.refuse = self.lose_answer = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        pass  # a client has hung up

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

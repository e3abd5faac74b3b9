"""Serves gcp-storage-emulator on loopback, with the bucket `bucket`, and prints its port.

The emulator's own server has one thread, so a download that Arrow has not yet consumed blocks every other request.
This runs the same request handler on a threaded server.
"""

import io
import threading
from contextlib import suppress
from functools import partial
from http.server import ThreadingHTTPServer

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

STORAGE_LOCK = threading.Lock()


class BufferedRequestHandler(RequestHandler):
    def handle(self):
        """Hold the lock while the emulator, which is not thread-safe, builds a response, but not while sending it."""
        connection, self.wfile = self.wfile, io.BytesIO()
        self.rfile.peek(1)
        with STORAGE_LOCK:
            super().handle()
        # Arrow closes a download that it does not need to the end.
        with suppress(ConnectionError):
            connection.write(self.wfile.getvalue())

    def parse_request(self):
        """Answer `Expect: 100-continue`, for which the client otherwise waits one second in each large upload."""
        is_valid = super().parse_request()
        if is_valid and self.headers.get("Expect") == "100-continue":
            self.connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        return is_valid


class Server(ThreadingHTTPServer):
    request_queue_size = 128


storage = Storage(use_memory_fs=True)
create_bucket("bucket", storage)
server = Server(("127.0.0.1", 0), partial(BufferedRequestHandler, storage))
print(server.server_port, flush=True)
server.serve_forever()

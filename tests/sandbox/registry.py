"""An image registry on loopback that has one image, under any name that it is told."""

import gzip
import hashlib
import json
import platform
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.sandbox.image import write_root_file_system

OCI = "application/vnd.oci.image"
MANIFEST = f"{OCI}.manifest.v1+json"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def manifest_and_blobs(folder, config):
    write_root_file_system(archive := folder / "layer.tar", has_python=False)
    layer = gzip.compress(archive.read_bytes(), 1)
    description = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [digest(archive.read_bytes())]},
    }
    blobs = {"config.v1+json": json.dumps(description).encode(), "layer.v1.tar+gzip": layer}
    first, second = (
        {"mediaType": f"{OCI}.{kind}", "digest": digest(blob), "size": len(blob)}
        for kind, blob in blobs.items()
    )
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": first, "layers": [second]}
    return json.dumps(manifest).encode(), {digest(blob): blob for blob in blobs.values()}


@contextmanager
def serving_image(folder, repositories, config):
    """Gives its address, and the list of the paths that have been fetched."""
    manifest, blobs = manifest_and_blobs(folder, config)
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, _, reference = self.path.removeprefix("/v2/").rpartition("/")
            repository, _, kind = name.rpartition("/")
            found = {"manifests": manifest, "blobs": blobs.get(reference)}.get(kind)
            body = b"{}" if self.path == "/v2/" else repository in repositories and found
            self.send_response(200 if body else 404)
            body = (
                body or b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
            )
            self.send_header("Content-Type", MANIFEST if body is manifest else "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Docker-Content-Digest", digest(body))
            self.end_headers()
            return body

        def do_GET(self):
            fetched.append(self.path)
            self.wfile.write(self.do_HEAD())

        def handle(self):
            if self.request.recv(1, socket.MSG_PEEK).isalpha():  # a client tries TLS first
                super().handle()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()

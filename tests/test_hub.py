"""The Hugging Face hub's client, against a mirror on loopback."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

CLIENT = """
import fcm_jax
try:
    fcm_jax.{}
except fcm_jax.errors.FcmError as error:
    print(error)
"""
SHARD = {"type": "file", "path": "train.parquet", "size": 1, "oid": "0" * 40}


class Mirror(http.server.BaseHTTPRequestHandler):
    """Lists a file but has none. Every request takes a new connection."""

    def do_GET(self):
        listing = [SHARD] if "/tree/" in self.path else {"id": "me/set", "sha": "0" * 40}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(listing).encode())

    def do_HEAD(self):
        self.server.asked.append(self.path.rpartition("/")[2])
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("call", "file"),
    [("load('timm/resnet18')", "config.json"), ("load_dataset('hf:me/set')", "train.parquet")],
)
def test_a_timeout_of_years_still_reaches_the_hub(call, file, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", CLIENT.format(call)]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        server.shutdown()
    assert file in server.asked, done.stdout + done.stderr
    assert "could not download" in done.stdout

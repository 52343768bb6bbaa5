"""Runs in a pod until its input ends: an engine with hits, misses and a /metrics of its own."""

import os
import select
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np

import kvcairn

SPACE = kvcairn.Space("<b>bold</b>@1", kvcairn.Layout(1, 1, 8, "float16"), page_tokens=16)
TOKENS = list(range(64))


class Metrics(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'vllm:kvcairn_loads_total{result="loaded"} 1\n')

    def log_message(self, *_):
        pass


server = HTTPServer((sys.argv[1], 8000), Metrics)
threading.Thread(target=server.serve_forever, daemon=True).start()
with kvcairn.connect(os.environ["KVCAIRN_CACHE"], timeout=10) as cache:
    cache.store(SPACE, TOKENS, np.ones((1, 2, 1, 64, 8), "float16")).result()
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        with cache.match(SPACE, TOKENS) as hit:
            hit.load()
        cache.report_first_token(SPACE, 0.05, "cache", saved_gpu_seconds=0.4)
        cache.match(SPACE, TOKENS[::-1], request_id="<i>cold</i>&?#").close()
        cache.report_first_token(SPACE, 0.45, "computed")

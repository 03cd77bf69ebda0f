"""An OpenAI-compatible server with the gaps that its flags name. It answers "word word ..."."""

import argparse
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--name", help="the only model name that it takes. Default: the folder")
parser.add_argument("--lists", nargs="*", help="in /v1/models, which it otherwise lacks")
parser.add_argument("--refuses", nargs="*", default=[], help="paths, fields, field=value, or `ids`")
parser.add_argument("--loading", type=int, default=0, help="how many requests get 503")
parser.add_argument("--drops", action="store_true", help="a connection, without saying so")
parser.add_argument("--version")
parser.add_argument("--config")
options = parser.parse_args()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1" if options.drops else "HTTP/1.0"

    def reply(self, status, text=""):
        options.loading -= 1
        self.send_response(status if options.loading < 0 else 503)
        if options.drops:
            self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())
        if options.drops and self.headers["Connection"] != "close":
            self.rfile.read(1)  # the client has begun to use it again
            self.close_connection = True

    def do_GET(self):
        if self.path == "/v1/models" and options.lists:
            self.reply(200, json.dumps({"data": [{"id": one} for one in options.lists]}))
        elif self.path == "/info" and options.version:
            self.reply(200, json.dumps({"version": options.version}))
        else:
            self.reply(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        used = {self.path, *body, "ids" if isinstance(body.get("prompt"), list) else ""}
        used |= {f"{name}={value}" for name, value in body.items()}
        key = os.environ.get("QUIRKY_KEY")
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self.reply(401)
        if body["model"] != (options.name or options.model) or used & set(options.refuses):
            return self.reply(400, "no")
        choice = {"text": " word", "delta": {"content": " word"}, "message": {"content": "word"}}
        if not body.get("stream"):
            return self.reply(200, json.dumps({"choices": [choice | {"finish_reason": "stop"}]}))
        chunks = [*[choice] * (body["max_tokens"] - 1), choice | {"finish_reason": "length"}]
        return self.reply(200, "".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in chunks))

    def log_message(self, *arguments):
        pass


if options.config and not os.access(options.config, os.R_OK):
    sys.exit(f"Error: can't read {options.config}")
HTTPServer((options.host, options.port), Handler).serve_forever()

"""Serves an older ClickHouse engine over HTTP, one statement at a time and with no accounts.

Its arguments are a folder and a port. Those releases of chDB cannot listen by themselves.
"""

import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import _chdb
import lz4.frame

FOLDER = Path(sys.argv[1])
ENGINE = _chdb.connect(str(FOLDER / "data"))
TURN = threading.Lock()
OF_THE_PROTOCOL = ("query_id", "wait_end_of_query")
BINARY_INSERT = re.compile(rb"(INSERT INTO .+?) (FORMAT RowBinary\w*)\n", re.DOTALL)


def query(sql: str) -> bytes:
    return bytes(ENGINE.query(sql, "TabSeparated").bytes())


def statement(body: bytes) -> str:
    """The engine takes only text, so an insert's rows are put in a file."""
    insert = BINARY_INSERT.match(body)
    if insert is None:
        return body.decode()
    rows = FOLDER / "inserted"
    rows.write_bytes(body[insert.end() :])
    if b" input(" in insert[1]:
        return insert[1].decode().replace(" input(", f" file('{rows}', 'RowBinary', ")
    # INFILE is read by the engine's client, which cannot give a MATERIALIZED column.
    if b"_cdc_hash" in insert[1]:
        source = f"file('{rows}', 'RowBinaryWithNamesAndTypes')"
        return f"{insert[1].decode()} SELECT * FROM {source} SETTINGS schema_inference_use_cache_for_file = 0"
    return f"{insert[1].decode()} FROM INFILE '{rows}' {insert[2].decode()}"


def execute(body: bytes, settings: dict[str, str]) -> bytes:
    with TURN:
        if settings:
            query("SET " + ", ".join(f"{name} = '{it}'" for name, it in settings.items()))
        try:
            return query(statement(body))
        finally:
            if settings:
                query("SET " + ", ".join(f"{name} = DEFAULT" for name in settings))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:
            return
        if "Content-Encoding" in self.headers:
            body = lz4.frame.decompress(body)
        parameters = parse_qsl(urlsplit(self.path).query)
        try:
            answer = execute(body, {name: it for name, it in parameters if name not in OF_THE_PROTOCOL})
            self.send_response(200)
            self.send_header("X-ClickHouse-Query-Id", "1")
        except RuntimeError as error:
            answer = str(error).encode()
            self.send_response(500)
            for code in re.findall(r"Code: (\d+)", str(error))[:1]:
                self.send_header("X-ClickHouse-Exception-Code", code)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()

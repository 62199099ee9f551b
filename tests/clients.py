"""Clients for the protocols that have no library of their own."""

import json
import socket
from urllib.parse import urlsplit

import httpx2
from websockets.sync.client import connect

WIDGETS = "/gradio_api/component_server/"


def posting(url, path, body):
    """An open connection, for a test to drop."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port))
    data = json.dumps(body).encode()
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
    return connection


def april_stream(url, prompt, params):
    with connect(f"{url.replace('http', 'ws')}/queue/join") as websocket:
        for message in map(json.loads, websocket):
            if message["msg"] == "send_hash":
                websocket.send(json.dumps({"session_hash": "abc", "fn_index": 29}))
            elif message["msg"] == "send_data":
                websocket.send(
                    json.dumps({"session_hash": "abc", "fn_index": 29, "data": [json.dumps([prompt, params])]})
                )
            elif "output" in message:
                yield message


def call_textgen(url, *data):
    """As curl would. Returns the last event's data: the outputs, or an object with the error."""
    event = httpx2.post(f"{url}/gradio_api/call/textgen", json={"data": data}).json()["event_id"]
    events = httpx2.get(f"{url}/gradio_api/call/textgen/{event}", timeout=120).text
    return json.loads(events.rpartition("\ndata: ")[2])


def widget_caller(http, name):
    """Calls a widget's server functions as its script does."""
    [widget] = (each["id"] for each in http.get("/config").json()["components"] if each["props"].get("elem_id") == name)

    def call(function, value=None, **intent):
        return http.post(WIDGETS, json=call.body(function, value or intent)).raise_for_status().json()

    call.body = lambda name, data: {"component_id": widget, "fn_name": name, "data": data, "session_hash": "tab"}
    return call

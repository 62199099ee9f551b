"""Clients for the protocols that have no library of their own."""

import json
import socket
from urllib.parse import urlsplit

import httpx
from websockets.sync.client import connect


def posting(url, path, body):
    """An open connection, for a test to drop."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port))
    data = json.dumps(body).encode()
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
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
    event = httpx.post(f"{url}/gradio_api/call/textgen", json={"data": data}).json()["event_id"]
    events = httpx.get(f"{url}/gradio_api/call/textgen/{event}", timeout=120).text
    return json.loads(events.rpartition("\ndata: ")[2])


def widget_caller(http, name):
    """Calls a widget's server functions as its script does."""
    [widget] = (each["id"] for each in http.get("/config").json()["components"] if each["props"].get("elem_id") == name)

    def call(function, value=None, **intent):
        body = {"component_id": widget, "fn_name": function, "data": value or intent, "session_hash": "tab"}
        return http.post("/gradio_api/component_server/", json=body).raise_for_status().json()

    return call

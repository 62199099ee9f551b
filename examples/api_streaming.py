"""Print a reply while it is written: python examples/api_streaming.py [URL]"""

import sys

from gradio_client import Client

client = Client(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:7860", verbose=False, analytics_enabled=False)
prompt = "Five things to take on a long walk:\n1."
job = client.submit(prompt, {"preset": "Greedy", "custom_stopping_strings": ["\n4."]}, api_name="/textgen")

printed = ""
for reply in job:  # each is the whole reply so far
    # It only grows, unless an extension rewrites what came before.
    print(reply.removeprefix(printed) if reply.startswith(printed) else f"\n{reply}", end="", flush=True)
    printed = reply
job.result()  # raises if the server reported an error
print()

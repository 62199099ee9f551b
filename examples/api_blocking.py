"""Ask a running Tokenloom for one finished reply: python examples/api_blocking.py [URL]"""

import sys

from gradio_client import Client

client = Client(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:7860", verbose=False, analytics_enabled=False)
prompt = "Question: What is the capital of Italy?\nAnswer: Rome\nQuestion: What is the capital of France?\nAnswer:"
params = {"temperature": 0, "max_new_tokens": 40, "custom_stopping_strings": r'"\n", "Question:"'}

print(client.predict(prompt, params, api_name="/textgen"))

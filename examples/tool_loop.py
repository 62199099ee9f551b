"""An agent that stops at "Observation:", runs a tool and goes on: python examples/tool_loop.py [URL]

Without the stop, the model would make up the tool's result.
"""

import operator
import re
import sys

from gradio_client import Client

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
PARAMS = {"temperature": 0, "max_new_tokens": 60, "custom_stopping_strings": r'"Observation:", "\n\n"'}
MOST_STEPS = 5
EXAMPLES = """Question: What is 12 times 34?
Action: calculate(12 * 34)
Observation: 408
Answer: 408

Question: What is 905 minus 77?
Action: calculate(905 - 77)
Observation: 828
Answer: 828

Question: What is 61 times 250?
Action: calculate(61 * 250)
Observation: 15250
Answer: 15250

"""


def calculate(expression: str) -> str:
    """The model's text is parsed, never evaluated."""
    match = re.fullmatch(r"\s*(-?\d+(?:\.\d+)?)\s*([-+*/])\s*(-?\d+(?:\.\d+)?)\s*", expression)
    if not match:
        return "Give two numbers and one of + - * /."
    try:
        return f"{OPERATORS[match[2]](float(match[1]), float(match[3])):.15g}"
    except ZeroDivisionError:
        return "Cannot divide by zero."


def solve(client: Client, question: str) -> str:
    transcript = f"Question: {question}\n"
    for _ in range(MOST_STEPS):
        step = client.predict(EXAMPLES + transcript, PARAMS, api_name="/textgen")
        transcript += step
        call = re.search(r"calculate\((.*)\)", step)
        if not call:
            break
        transcript += f"Observation: {calculate(call[1])}\n"
    return transcript


if __name__ == "__main__":
    url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:7860"
    print(solve(Client(url, verbose=False, analytics_enabled=False), "What is 4871 times 293?"))

"""All that touches Gradio's internals."""

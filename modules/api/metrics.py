"""What `/metrics` tells Prometheus about the HTTP APIs' work."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from modules.generation.reply import Reply


class Metrics:
    def __init__(self, jobs: Callable[[], int], is_ready: Callable[[], bool]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("tokenloom_jobs", "Jobs that are running or waiting.", registry=registry).set_function(jobs)
        Gauge("tokenloom_model_ready", "1 when a model is loaded.", registry=registry).set_function(is_ready)
        self._replies = Counter("tokenloom_replies", "Finished replies.", ["finish_reason"], registry=registry)
        self._tokens = Counter("tokenloom_tokens", "Tokens read, reused and written.", ["kind"], registry=registry)
        seconds = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
        self._first = Histogram(
            "tokenloom_first_token_seconds", "To a reply's first token.", buckets=seconds, registry=registry
        )
        self._whole = Histogram("tokenloom_reply_seconds", "To a reply's end.", buckets=seconds, registry=registry)

    def count(self, reply: Reply, seconds: float) -> None:
        self._replies.labels(reply.finish_reason).inc()
        for kind in ("prompt", "cached", "completion"):
            self._tokens.labels(kind).inc(getattr(reply, f"{kind}_tokens"))
        self._first.observe(reply.prompt_seconds)
        self._whole.observe(seconds)

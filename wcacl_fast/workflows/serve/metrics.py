"""What `/metrics` tells Prometheus. Its labels are statuses and tasks, and nothing that a client makes up."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_ROWS = tuple(2**power for power in range(9))


class Metrics:
    def __init__(self) -> None:
        self.registry = ours = CollectorRegistry()
        ProcessCollector(registry=ours)
        self.requests = Counter("wcacl_requests", "Requests to /predict", ["status"], registry=ours)
        self.seconds = Histogram(
            "wcacl_request_seconds", "From a request's arrival to its answer", buckets=_SECONDS, registry=ours
        )
        self.rows = Counter("wcacl_rows", "Rows that were answered", ["task"], registry=ours)
        self.cut = Counter("wcacl_cut_rows", "Rows that were too long to read whole", ["task"], registry=ours)
        self.batch_rows = Histogram("wcacl_batch_rows", "Rows of a batch", buckets=_ROWS, registry=ours)
        self.queue = Gauge("wcacl_queue_requests", "Requests that wait for their answers", registry=ours)

"""The inference engine: the scheduler, jobs, the prefix cache, sampling and speculation, on the model's own thread."""

"""A worker process that warms up once, then measures one round per request.

Rounds can thus alternate between libraries that would interfere with each other in one process.
"""

import json
import resource
import subprocess
import sys
import time


def serve_workloads(*workloads):
    """Sets up the workload named in `sys.argv`, then measures one round per line of stdin.

    A workload returns the function that measures a round. That function's attributes are included
    in the first response.
    """
    name, settings = sys.argv[1], json.loads(sys.argv[2])
    # Reserve stdout for responses, and redirect whatever libraries print to stderr.
    responses, sys.stdout = sys.stdout, sys.stderr
    start_time = time.perf_counter()
    measure_round = {workload.__name__: workload for workload in workloads}[name](**settings)
    setup_info = vars(measure_round) | {"warm_up_seconds": time.perf_counter() - start_time}
    print(json.dumps(setup_info), file=responses, flush=True)
    for _ in sys.stdin:
        value = measure_round()
        peak_memory_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(
            json.dumps({"value": value, "peak_memory_mb": peak_memory_mb}),
            file=responses,
            flush=True,
        )


class Worker:
    """The client of a subprocess that runs `serve_workloads`."""

    def __init__(self, script, workload, python=sys.executable, **settings):
        self._command = [python, str(script), workload, json.dumps(settings)]

    def warm_up(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(self._command, text=True, **pipes)
        return self._read_response()

    def measure_round(self):
        print(file=self._process.stdin, flush=True)
        return self._read_response()

    def close(self):
        self._process.kill()
        self._process.wait()

    def _read_response(self):
        if not (line := self._process.stdout.readline()):
            raise subprocess.CalledProcessError(self._process.wait(), self._command)
        return json.loads(line)

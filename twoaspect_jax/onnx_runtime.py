"""Runs other people's ONNX files on the CPU."""

import os
from typing import Any

ERRORS_ONLY = 3


def open_session(graph: bytes) -> Any:
    """On one thread, since the model's own work has the cores. It reports to no one."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, ERRORS_ONLY
    options.enable_mem_pattern = False  # it would keep a plan for each shape of picture
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

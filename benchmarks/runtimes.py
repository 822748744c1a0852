"""The inference engines, each running the PyTorch network's ONNX export in float32."""

import sys

from benchmarks.job import Job, Run
from fcm_jax.runtime.process import usable_cores


def openvino(job: Job) -> Run:
    sys.modules["openvino_telemetry"] = None  # Otherwise the import reports to its makers.
    from openvino import Core

    core, images = Core(), job.batches[0][0].transpose(0, 3, 1, 2).copy()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": usable_cores()}
    model = core.compile_model(core.read_model(job.onnx), "CPU", settings)
    return lambda count: [model(images) for _ in range(count)][-1][0]


def onnxruntime(job: Job) -> Run:
    from onnxruntime import InferenceSession, SessionOptions, disable_telemetry_events

    disable_telemetry_events()
    options = SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = InferenceSession(job.onnx, options)
    inputs = {"images": job.batches[0][0].transpose(0, 3, 1, 2).copy()}
    return lambda count: [session.run(None, inputs) for _ in range(count)][-1][0]

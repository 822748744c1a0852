"""The network in PyTorch, with our pool-first head, as that is the faster form there too."""

import itertools
import math
from typing import Any

import numpy as np
import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.cases import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY
from benchmarks.job import Job, Run


def _parameter(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(array).contiguous())


def _norm(kind: type, params: Any, statistics: Any) -> nn.Module:
    norm = kind(len(params["bias"]))
    norm.weight, norm.bias = _parameter(params["scale"]), _parameter(params["bias"])
    norm.running_mean, norm.running_var = (torch.tensor(statistics[key]) for key in ("mean", "var"))
    return norm


def _layer(params: Any, statistics: Any, stride: int, relu: bool, train: bool) -> nn.Module:
    kernel = params["conv"]["kernel"]
    conv = nn.Conv2d(*kernel.shape[2:], len(kernel), stride, len(kernel) // 2, bias=False)
    conv.weight = _parameter(kernel.transpose(3, 2, 0, 1))
    modules = [conv]
    if "norm" in params:
        norm = _norm(nn.BatchNorm2d, params["norm"], statistics["norm"])
        modules = [conv, norm] if train else [fuse_conv_bn_eval(conv.eval(), norm.eval())]
    else:
        conv.bias = _parameter(params["conv"]["bias"])
    return nn.Sequential(*modules, *[nn.ReLU(inplace=True)] * relu)


def _shortcut(unit: Any) -> Any:
    """A unit's projection, as the variables of a layer."""
    return {name.removeprefix("shortcut_"): part for name, part in unit.items()}


class Network(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        params, statistics = job.variables["params"], job.variables["batch_stats"]
        self.he, self.units = job.style == "he", job.units
        self.total_stride = math.prod(stride for _, _, stride in job.units)
        self.stem = _layer(
            params["stem"], statistics.get("stem"), job.stem_stride, self.he, job.train
        )
        if job.stem_stride > 1:
            self.stem.append(nn.MaxPool2d(3, 2, 1))
        self.shortcuts = nn.ModuleDict()
        for name, _, stride in job.units:
            if "shortcut_conv" in params[name]:
                variables = _shortcut(params[name]), _shortcut(statistics[name])
                self.shortcuts[name] = _layer(*variables, stride, False, job.train)
        self.layers = nn.ModuleList(
            _layer(params[name][layer], statistics[name].get(layer), step, relu, job.train)
            for name, _, stride in job.units
            for layer, step, relu in (("layer1", stride, True), ("layer2", 1, False))
        )
        head = params["readout"]
        taps = ["stem", *(f"{name}.layer{n}" for name, _, _ in job.units for n in (1, 2))]
        # The taps that need no projection are the last ones.
        keys = [key for tap in taps if (key := f"project_{tap}") in head]
        self.projections = nn.ParameterList(_parameter(head[key]) for key in keys)
        self.norm = nn.Identity()
        if not self.he:
            self.norm = _norm(nn.BatchNorm1d, head["pool_norm"], statistics["readout"]["pool_norm"])
        self.kernel, self.bias = (_parameter(head["classifier"][key]) for key in ("kernel", "bias"))

    def pool(self, index: int, tap: Tensor, stride: int) -> Tensor | int:
        if self.he:
            return 0
        pooled = tap[:, :, ::stride, ::stride].mean((2, 3))
        return pooled @ self.projections[index] if index < len(self.projections) else pooled

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        later = self.total_stride
        total = self.pool(0, x, later)
        for index, (name, width, stride) in enumerate(self.units):
            later //= stride
            first = self.layers[2 * index](x)
            second = self.layers[2 * index + 1](first)
            total = total + self.pool(2 * index + 1, first, later)
            total = total + self.pool(2 * index + 2, second, later)
            if name in self.shortcuts:
                x = self.shortcuts[name](x)
            elif stride > 1:
                x = x[:, :, ::stride, ::stride]
            if margin := (width - x.shape[1]) // 2:
                x = functional.pad(x, (0, 0, 0, 0, margin, margin))
            x = (x + second).relu_() if self.he else x + second
        return self.norm(total + x.mean((2, 3))) @ self.kernel + self.bias


def to_onnx(job: Job) -> bytes:
    images = torch.tensor(job.batches[0][0]).permute(0, 3, 1, 2).contiguous()
    program = torch.onnx.export(Network(job).eval(), images, input_names=["images"], verbose=False)
    return program.model_proto.SerializeToString()


def build(job: Job, channels_last: bool, compiled: bool, bfloat16: bool) -> Run:
    device = "cuda" if job.gpu else "cpu"
    layout = torch.channels_last if channels_last else torch.contiguous_format
    torch.backends.cudnn.benchmark = True
    network = Network(job).to(device, memory_format=layout).train(job.train)
    batches = itertools.cycle(
        (
            torch.tensor(x).permute(0, 3, 1, 2).to(device).contiguous(memory_format=layout),
            torch.tensor(y).long().to(device),
        )
        for x, y in job.batches
    )

    def forward(images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            logits = network(images).float()
        return functional.cross_entropy(logits, labels) if job.train else logits

    if compiled:
        options = {"triton.cudagraphs": job.gpu, "freezing": not job.train}
        torch._inductor.config.freezing = not job.train  # Read before `options` apply.
        forward = torch.compile(forward, options=options, fullgraph=True)
    groups = [
        {
            "params": [p for p in network.parameters() if (p.ndim > 1) == decayed],
            "weight_decay": WEIGHT_DECAY * decayed,
        }
        for decayed in (True, False)
    ]
    optimizer = torch.optim.SGD(
        groups, LEARNING_RATE, MOMENTUM, fused=job.gpu or None, foreach=not job.gpu or None
    )

    def run(count: int) -> np.ndarray:
        with torch.set_grad_enabled(job.train):
            for _ in range(count):
                torch.compiler.cudagraph_mark_step_begin()
                result = forward(*next(batches))
                if job.train:
                    result.backward()
                    optimizer.step()
                    optimizer.zero_grad()
        return result.detach().cpu().numpy()

    return run

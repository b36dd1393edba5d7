"""A strict stand-in for a CUDA GPU, which computes on the CPU.

    with simulated_gpu() as seen:
        CapsIE.from_pretrained("capsie-32", device="cuda").embed(images)
    seen.waits  # {(file:line, operator): count}: where a real GPU would make the host wait

Tensors report `cuda:0`, so the product takes its CUDA branches and torch applies its own CUDA autocast lists. As CUDA
does, it refuses mixed devices (but for CPU scalars and CPU indices), `.numpy()`, CPU generators and integer matrix
products. A copy to the device counts as a wait unless it is non-blocking, and small or from pinned memory.

`mps=True` also refuses what Apple's backend does: float64, uneven adaptive pooling, border padding, and operators
without an MPS kernel in this torch or in torch 2.6.
Tensors then say `is_mps`, but the label stays "cuda", so branches on `device.type == "mps"` do not run.
`bf16=False` is an older GPU, with fp16 and loss scaling. `tf32=True` rounds as an A100 does, where torch allows it.

It uses private torch calls and leaves a CUDA device guard behind, so it needs a process of its own.
"""

import functools
import re
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch.optim import optimizer
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from helpers.paths import FIXTURES

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
COPIES = {"copy_", "_to_copy", "_foreach_copy_", "_has_compatible_shallow_copy_type"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
TAKE_CPU_SCALARS = {"masked_fill", "masked_fill_", "fill_", "index_fill_", "floor_divide", *INDEXING}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount", "_linalg_check_errors"}
WAITING |= {"_linalg_eigh", "_linalg_svd"}  # they read their solver's status
SMALL_COPY = 1024  # bytes. CUDA queues up to 64 KB from pageable memory, but the tests' batches are smaller than that
PRIVATE_CALLS = ("_ensureCUDADeviceGuardSet", "_set_only_lift_cpu_tensors", "_DisableAutocast")


def why_unsuited():
    """The reason that this torch cannot simulate a GPU, if there is one."""
    if torch.version.cuda is None:
        return "simulating a GPU needs a CUDA build of torch"
    if torch.cuda.is_available():
        return "a real GPU is in the way of the simulated one"
    missing = [name for name in PRIVATE_CALLS if not hasattr(torch._C, name)]
    return f"torch {torch.__version__} has no {missing[0]}" if missing else None


@dataclass
class Seen:
    mps: bool = False
    tf32: bool = False
    waits: Counter = field(default_factory=Counter)
    pinned: dict = field(default_factory=dict)  # storages by their address, held so that none is used again

    def pin(self, tensor):
        if not self.is_pinned(tensor):
            tensor = tensor.clone()
            self.pinned[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def is_pinned(self, tensor):
        return not isinstance(tensor, OnDevice) and tensor.untyped_storage().data_ptr() in self.pinned


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=GPU
        )
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(Seen(), func, args, kwargs or {})

    def __tensor_flatten__(self):  # so that Module.to swaps parameters in place
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self.detach().cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol):  # as read back with map_location="cpu"
        return self.held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(id(self), torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin)


def _place():
    frame = sys._getframe()
    while frame and not re.search("capsie_(hub|train)", frame.f_code.co_filename):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}" if frame else "?"


def without_mps_kernel(table):
    """The operators that a native_functions.yaml of torch gives no MPS kernel."""
    text = table.read_text()
    entries = {entry.split("(")[0]: re.sub("#.*", "", entry) for entry in text.split("\n- func: ")[1:]}

    def lacks(entry):
        keys = " ".join(re.findall(r"^    ([\w, ]+):", entry, re.M))
        if re.search(r"\bMPS\b|Composite", keys):
            return False
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            return lacks(entries[delegate[1]])
        return bool(re.search(r"\b(CPU|CUDA)\b", keys))

    return {name for name, entry in entries.items() if lacks(entry)} - {"native_dropout", "native_dropout_backward"}


@functools.cache
def _without_mps():
    import torchgen

    now = without_mps_kernel(Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml")
    return now | set(re.sub("#.*", "", (FIXTURES / "mps-kernels-after-2.6.txt").read_text()).split())


def _check(seen, func, name, args, kwargs, tensors):
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice)]
    if name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        if not isinstance(args[0], OnDevice) and any(isinstance(index, OnDevice) for index in indices):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
        is_fill = name != "index" and len(indices) == 1 and indices[0].dtype == torch.bool and args[2].numel() == 1
        if not is_fill and any(index.dtype == torch.bool or not isinstance(index, OnDevice) for index in indices):
            seen.waits[_place(), name] += 1
    if name not in COPIES:
        if torch.Tag.pointwise in func.tags or name in TAKE_CPU_SCALARS or name.startswith("_foreach"):
            written = [args[0]] if name.endswith("_") else [kwargs.get("out")]
            on_host = [tensor for tensor in on_host if tensor.ndim or any(tensor is one for one in written)]
        if on_host and len(on_host) < len(tensors) and not name.endswith("_like"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {func}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {func}")
    if name in PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"{name}_cuda not implemented for {tensors[0].dtype}")
    if func.namespace in ("onednn", "quantized", "mkldnn"):
        raise NotImplementedError(f"Could not run {func} with arguments from the 'CUDA' backend")
    if name in WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        seen.waits[_place(), name] += 1
    if seen.mps and func.name().removeprefix("aten::") in _without_mps():
        raise NotImplementedError(f"The operator {func} is not currently implemented for the MPS device")
    if seen.mps and name == "grid_sampler_2d" and args[3] == 1:
        raise RuntimeError("MPS: Unsupported Border padding mode")
    pooled_sides = zip(args[0].shape[-2:], args[1], strict=True) if name == "_adaptive_avg_pool2d" else ()
    if seen.mps and any(max(sides) % min(sides) for sides in pooled_sides):
        raise RuntimeError(f"Adaptive pool MPS: input sizes must be divisible by output sizes: {args[0].shape}")


def _as_tf32(values):
    return ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _tensors_in(values):
    """Like the next, several times faster than torch's pytrees."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


def _map_tensors(function, value):
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _held(tensor):
    return tensor.held if isinstance(tensor, OnDevice) else tensor


@functools.cache
def _has_aliases(func):
    return any(argument.alias_info for argument in func._schema.arguments)


def _run(seen, func, args, kwargs):
    name = func.overloadpacket.__name__
    tensors = list(_tensors_in((*args, *kwargs.values())))
    had_device = any(isinstance(tensor, OnDevice) for tensor in tensors)
    asked = kwargs.get("device")
    to_device = had_device if asked is None else asked.type == "cuda"
    if not had_device and not to_device:
        return func(*args, **kwargs)
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):  # under inference_mode
        with _Dispatch(seen):
            return func.decompose(*args, **kwargs)
    _check(seen, func, name, args, kwargs, tensors)
    if name == "copy_":
        to_device = isinstance(args[0], OnDevice)
    if name in ("_to_copy", "copy_") and isinstance(tensors[-1], OnDevice) != to_device:
        is_non_blocking = kwargs.get("non_blocking") or args[2:3] == (True,)
        if not is_non_blocking or (to_device and tensors[-1].nbytes > SMALL_COPY and not seen.is_pinned(tensors[-1])):
            seen.waits[_place(), "to device" if to_device else "to host"] += 1
    plain_args = _map_tensors(_held, args)
    plain_kwargs = {key: _map_tensors(_held, value) for key, value in kwargs.items()}
    if asked is not None and asked.type == "cuda":
        plain_kwargs["device"] = torch.device("cpu")
    if seen.tf32 and tensors and tensors[0].dtype == torch.float32:
        if name == "convolution" and torch.backends.cudnn.allow_tf32:
            plain_args = (*map(_as_tf32, plain_args[:2]), *plain_args[2:])
        elif name in ("mm", "bmm", "addmm", "baddbmm") and torch.backends.cuda.matmul.allow_tf32:
            plain_args = (*plain_args[:-2], *map(_as_tf32, plain_args[-2:]))
    with torch._C._DisableAutocast():
        result = func(*plain_args, **plain_kwargs)
    if not to_device:
        return result
    if seen.mps and any(tensor.dtype == torch.float64 for tensor in _tensors_in([result])):
        raise TypeError(f"Cannot convert a MPS Tensor to float64 dtype, in {func}")
    result = _map_tensors(OnDevice, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if had_device and _has_aliases(func) else result


class _Dispatch(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(self.seen, func, args, kwargs or {})


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **more):
    """The real one asks the driver which kernel to use."""
    if not isinstance(query, OnDevice):
        return torch._C._nn.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **more)
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (one.to(torch.get_autocast_dtype("cuda")) for one in (query, key, value))
    with torch.autocast("cuda", enabled=False):
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **more)[0]


@torch.no_grad()
def _backward(loss, gradient=None, *_, **__):
    """torch's engine asks the driver for streams, so the graph is walked here, latest node first."""
    pending = {loss.grad_fn: {loss.output_nr: torch.ones_like(loss) if gradient is None else gradient}}
    while pending:
        node = max(pending, key=lambda node: -1 if hasattr(node, "variable") else node._sequence_nr())
        arrived = pending.pop(node)
        if hasattr(node, "variable"):
            leaf = node.variable
            leaf.grad = torch.empty_like(leaf).copy_(arrived[0]) if leaf.grad is None else leaf.grad + arrived[0]
            continue
        inputs = [arrived.get(place) for place in range(len(node._input_metadata))]
        if hasattr(node, "apply"):  # a Python function is given zeros for its unused outputs
            zeros = (torch.zeros(one.shape, dtype=one.dtype, device=loss.device) for one in node._input_metadata)
            inputs = [zero if one is None else one for one, zero in zip(inputs, zeros, strict=True)]
        outputs = getattr(node, "apply", node)(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for (before, place), output in zip(node.next_functions, outputs, strict=True):
            if before is not None and output is not None:
                wanted = before._input_metadata[place]
                output = output.sum_to_size(wanted.shape).to(wanted.dtype)
                sums = pending.setdefault(before, {})
                sums[place] = sums[place] + output if place in sums else output


@contextmanager
def simulated_gpu(*, mps=False, bf16=True, tf32=False):
    seen = Seen(mps, tf32)
    torch._C._ensureCUDADeviceGuardSet()
    answers = {
        "_lazy_init": None, "is_available": True, "is_bf16_supported": bf16, "current_device": 0, "device_count": 1,
        "is_current_stream_capturing": False, "synchronize": None, "manual_seed_all": None,
        "get_device_name": "a simulated GPU", "reset_peak_memory_stats": None, "max_memory_allocated": 0,
    }  # fmt: skip
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        for target, value in {
            "torch.nn.functional.scaled_dot_product_attention": _attention,
            "torch.autograd.backward": _backward,
            "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
            "torch.accelerator.is_available": lambda: False,  # a loader would pin in a thread that asks the driver
            "torch.accelerator.synchronize": lambda *_: None,
            "torch.cuda.Event": mock.Mock,
            "torch.Tensor.pin_memory": lambda tensor: seen.pin(tensor),
            "torch.Tensor.is_pinned": lambda tensor: seen.is_pinned(tensor),
            "torch.optim.Optimizer._accelerator_graph_capture_health_check": lambda _: None,
        }.items():
            stack.enter_context(mock.patch(target, value))
        stack.enter_context(
            mock.patch.object(optimizer, "_foreach_supported_types", [*optimizer._foreach_supported_types, OnDevice])
        )
        stack.enter_context(mock.patch.object(OnDevice, "is_mps", mps))
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(_Dispatch(seen))
        yield seen

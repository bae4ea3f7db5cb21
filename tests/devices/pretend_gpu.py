"""A GPU for machines without one. Its tensors keep CPU values, but claim to be on CUDA or MPS and follow their rules.

It changes torch for good and leans on private names, so it belongs in a process of its own. Autocast, cuDNN, memory and
speed are beyond it.
"""

import contextlib
import functools
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from tests.devices.mps_operators import lacking

aten = torch.ops.aten
CUDA, MPS = torch.device("cuda", 0), torch.device("mps", 0)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# On CUDA these read a value on the host, although no tag says so.
_HIDDEN_READS = {aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor, aten._linalg_check_errors.default}
_HERE = Path(__file__)


class Gpu:
    """What is pretended at the moment, and the rules that have been broken."""

    device = CUDA
    faults = None
    has_float64 = False
    operators = 0
    stepping = threading.local()


def _note(fault):
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == str(_HERE) or "site-packages" in frame.f_code.co_filename):
        frame = frame.f_back
    Gpu.faults.add(f"{fault} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")


def _wait(reason):
    if Gpu.device == CUDA and getattr(Gpu.stepping, "now", False):
        _note(f"waits for the GPU: {reason}")


@contextlib.contextmanager
def allowing_float64(allowed=True):
    """For code that asks whether it is on MPS before it uses float64."""
    before, Gpu.has_float64 = Gpu.has_float64, allowed
    try:
        yield
    finally:
        Gpu.has_float64 = before


def must_not_wait(function):
    @functools.wraps(function)
    def watched(*arguments, **options):
        Gpu.stepping.now = True
        try:
            return function(*arguments, **options)
        finally:
            Gpu.stepping.now = False

    return watched


class GpuTensor(torch.Tensor):
    """To C++ it is a meta tensor, since autograd would ask a CUDA tensor for its stream."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False
    is_literal = False

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device="meta", **layout)
        tensor.held = held
        return tensor

    @property
    def device(self):
        return Gpu.device

    @property
    def is_cuda(self):
        return Gpu.device == CUDA

    @property
    def is_mps(self):
        return Gpu.device == MPS

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return _dispatch(operator, arguments, options or {})

    # These would reach for the values without passing the dispatcher.
    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype or self.dtype).to(CUDA)

    def __getitem__(self, index):
        return super().__getitem__(_without_lists(index))

    def __setitem__(self, index, value):
        super().__setitem__(_without_lists(index), value)

    def __repr__(self):
        return f"{self.held!r} on {self.device}"

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = GpuTensor(self.held.clone()).requires_grad_(self.requires_grad)
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin


_TENSORS = {GpuTensor, torch.Tensor, torch.nn.Parameter}


def _without_lists(index):
    if isinstance(index, tuple):
        return tuple(map(_without_lists, index))
    is_array = isinstance(index, list | range) or (type(index).__name__ == "ndarray" and index.ndim)
    return torch.as_tensor(index, dtype=None if len(index) else torch.long) if is_array else index


def _unwrapped(values, found):
    """The same values with CPU tensors. `found` collects the tensors as they were given."""
    result = []
    for value in values:
        if (kind := type(value)) is list:
            value = _unwrapped(value, found)
        elif kind in _TENSORS:
            found.append(value)
            value = value.held if kind is GpuTensor else value
        result.append(value)
    return result


def _wrapped(value, given):
    if isinstance(value, list | tuple):
        return type(value)([_wrapped(item, given) for item in value])
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64 and not Gpu.has_float64:
        _note("MPS has no float64")
    for own in given:
        if getattr(own, "held", own) is value:
            return own
    return GpuTensor(value)


def _dispatch(operator, arguments, options):
    tensors = []
    plain, values = _unwrapped(arguments, tensors), _unwrapped(options.values(), tensors)
    comes_from_gpu, target = GpuTensor in map(type, tensors), options.get("device")
    goes_to_gpu = target.type != "cpu" if target else comes_from_gpu
    if not comes_from_gpu and not goes_to_gpu:
        return operator(*arguments, **options)
    Gpu.operators += 1
    if operator is aten._to_copy.default:
        if comes_from_gpu != goes_to_gpu and not options.get("non_blocking"):
            _wait("a blocking copy")
    elif comes_from_gpu:
        _check_operands(operator, arguments, options, tensors)
    _check_for_mps(operator, arguments)
    result = operator(*plain, **dict(zip(options, values, strict=True)) | ({"device": "cpu"} if target else {}))
    if not goes_to_gpu:
        return result
    result = _wrapped(result, tensors if _traits(operator).mutates else ())
    if operator is aten.lift_fresh.default:
        result.is_literal = True
    if _traits(operator).reshapes_in_place:
        return return_and_correct_aliasing(operator, arguments, options, result)
    return result


def _check_operands(operator, arguments, options, tensors):
    on_host = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor) and tensor.ndim]
    if operator is aten.copy_.default:
        if not all(isinstance(tensor, GpuTensor) for tensor in tensors) and not any(arguments[2:]):
            _wait("a blocking copy")
        return
    if operator.overloadpacket in _INDEXING:
        indices = [index for index in arguments[1] if index is not None]
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
        if any(index.dtype == torch.bool or not isinstance(index, GpuTensor) for index in indices):
            _wait("indexing by a mask or from the host")
        if any(getattr(value, "is_literal", False) for value in arguments[2:]):
            _wait("assigning a Python number by index")
    elif _traits(operator).reads_values and "output_size" not in options:
        _wait(operator.__name__)
    if on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} has one on the CPU")
    if operator is aten._fused_adam_.default:
        for alike in zip(*arguments[:4], strict=True):
            if len({tuple(step for step, n in zip(t.stride(), t.shape, strict=True) if n > 1) for t in alike}) > 1:
                raise RuntimeError("Fused Adam needs a parameter, its gradient and its moments in one layout")


class _Traits(NamedTuple):
    mutates: bool
    reshapes_in_place: bool
    reads_values: bool
    is_on_mps: bool


@functools.cache
def _traits(operator):
    name, tags = operator.__name__.removesuffix(".default"), set(operator.tags)
    return _Traits(
        operator._schema.is_mutable,
        torch.Tag.inplace_view in tags,
        operator in _HIDDEN_READS or bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}),
        name not in lacking() or name.startswith("_amp_"),  # loss scaling is for float16, which MPS is not given
    )


def _is_channels_last(tensor):
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def _check_for_mps(operator, arguments):
    """Operators are checked under CUDA too, so that each method runs only once."""
    if not _traits(operator).is_on_mps:
        _note(f"MPS lacks {operator.__name__.removesuffix('.default')}")
    if operator is aten.native_batch_norm_backward.default and Gpu.device == MPS and not arguments[1].is_contiguous():
        _note("MPS gets channels-last batch norm wrong")
    if operator is aten.convolution.default and Gpu.device == MPS and _is_channels_last(arguments[1]):
        _note("channels-last weights would pass that layout on to MPS's norms")


class _Dispatching(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard against it is slow

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return _dispatch(operator, arguments, options or {})


class _RenamingMps(TorchFunctionMode):
    """Only a Mac's build knows MPS, so C++ hears of CUDA."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        def renamed(value):
            return CUDA if isinstance(value, torch.device) and value.type == "mps" else value

        return function(*map(renamed, arguments), **{name: renamed(value) for name, value in (options or {}).items()})


@contextlib.contextmanager
def _in_this_thread():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    with _Dispatching(), _RenamingMps() if Gpu.device == MPS else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def pretending(device):
    """Yields the faults, which grow as the block runs."""
    Gpu.device, Gpu.faults, Gpu.operators = device, set(), 0
    with _in_this_thread():
        yield Gpu.faults


def _refuse_backward_in_evaluation(module, inputs, outputs):
    if isinstance(module, torch.nn.RNNBase) and not module.training and outputs[0].requires_grad:
        outputs[0].register_hook(lambda _: _note("cuDNN has no backward pass for an RNN in evaluation mode"))


class _CurrentDevice(contextlib.nullcontext):
    pass


def install():
    """An Ampere GPU with 8 GiB, or a Mac's."""
    memory = 8 << 30
    both = {"synchronize": None, "empty_cache": None, "set_rng_state": None, "get_rng_state": torch.zeros(1).byte()}
    cuda = {
        **{"device_count": 1, "current_device": 0, "get_device_capability": (8, 0), "get_device_name": "Pretend GPU"},
        **{"mem_get_info": (memory, memory), "memory_reserved": 0, "memory_allocated": 0},
        **{"get_per_process_memory_fraction": 1.0, "is_bf16_supported": True, "is_current_stream_capturing": False},
        **dict.fromkeys(["_lazy_init", "set_device", "manual_seed_all"]),
    }
    mps = {"recommended_max_memory": memory, "current_allocated_memory": 0, "driver_allocated_memory": 0}
    for module, answers in ((torch.cuda, cuda), (torch.mps, mps)):
        for name, answer in (both | answers).items():
            setattr(module, name, lambda *_, answer=answer, **__: answer)
        module.manual_seed = torch.default_generator.manual_seed
    torch.cuda.is_available = lambda: Gpu.device == CUDA
    torch.backends.mps.is_available = lambda: Gpu.device == MPS
    torch.cuda.device = _CurrentDevice
    torch.backends.cudnn.enabled = False
    torch.Tensor.quantile = allowing_float64()(torch.Tensor.quantile)  # it asks in C++, which sees no MPS
    torch.Tensor.pin_memory = lambda tensor: tensor
    # In inference mode, composite operators would arrive whole, and hide their parts.
    torch.inference_mode = lambda mode=True: torch.no_grad() if mode else contextlib.nullcontext()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
        setattr(torch.optim.Optimizer, name, lambda _: None)
    torch.nn.modules.module.register_module_forward_hook(_refuse_backward_in_evaluation)
    run = threading.Thread.run
    threading.Thread.run = lambda thread: _in_this_thread()(run)(thread)

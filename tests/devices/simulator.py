"""A simulated device, "sim", which computes on the CPU and enforces the constraints of a GPU.

Its tensors do not mix with CPU tensors, it has a separate random generator, and it rounds the
operands of float32 products to TF32 when torch's flags enable that for CUDA. It also tracks its
memory. It does not simulate races, speed, or the rounding and the workspace of real kernels.

``register_device`` is irreversible, and makes "sim" torch's accelerator. Call it in a subprocess.
"""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE_TYPE = "sim"
IS_SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
_MATMUL_OPERATORS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_}
_CPU_INDEX_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FACTORIES = [
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
]


@dataclass
class Hardware:
    """The device's capabilities and usage counters. Tests may set any field."""

    has_float64: bool = True
    always_tf32: bool = False  # regardless of torch's flags
    peak_bytes: int = 0
    operations: dict = field(default_factory=lambda: {torch.float32: 0, torch.float64: 0})


hardware = Hardware()
_generator = torch.Generator()
_allocation_sizes = {}  # the size of each live allocation, by its storage's id
_libraries = []  # torch drops a library's kernels when the library is collected


def reset_hardware():
    vars(hardware).update(vars(Hardware()))


def get_allocated_bytes():
    return sum(_allocation_sizes.values())


class DeviceTensor(torch.Tensor):
    """Reports the simulated device, and stores its data in the CPU tensor ``host``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64 and not hardware.has_float64:
            raise TypeError("This device does not support float64.")  # the type that MPS raises
        tensor = cls._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=torch.device(DEVICE_TYPE, 0),
        )
        tensor.host = host
        _track_allocation(host.untyped_storage())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_operator(operator, *args, **kwargs or {})

    # torch implements these four without the dispatcher.

    def tolist(self):
        return self.host.tolist()

    def __repr__(self):
        return f"{self.host!r} on {DEVICE_TYPE}"

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __format__(self, specification):
        return self.host.__format__(specification)


def _track_allocation(storage):
    if id(storage) not in _allocation_sizes:
        _allocation_sizes[id(storage)] = storage.nbytes()
        weakref.finalize(storage, _allocation_sizes.pop, id(storage))
        hardware.peak_bytes = max(hardware.peak_bytes, get_allocated_bytes())


def _run_operator(operator, *args, **kwargs):
    """Run ``operator`` on the host tensors, and wrap its results as device tensors."""
    _check_placement(operator, args, kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    args, kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    destination = kwargs.get("device")
    if destination is not None:
        kwargs["device"] = torch.device("cpu")
    if operator.overloadpacket in _MATMUL_OPERATORS:
        args = (*args[:-2], *_prepare_operands(*args[-2:]))
    if torch.Tag.nondeterministic_seeded in operator.tags:
        with _use_device_generator():
            results = operator(*args, **kwargs)
    else:
        results = operator(*args, **kwargs)
    if destination is not None and destination.type == "cpu":
        return results

    def wrap_result(result):
        if operator._schema.is_mutable:  # an in-place operator returns the tensor it was given
            for tensor in tensors:
                if getattr(tensor, "host", tensor) is result:
                    return tensor
        return DeviceTensor(result)

    return tree_map_only(torch.Tensor, wrap_result, results)


def _check_placement(operator, args, kwargs):
    """Reject mixed devices as CUDA does: only copies, indices and 0-d inputs may be on the CPU."""
    if operator is aten.copy_.default:
        return
    if "mkldnn" in operator.name():
        raise RuntimeError(f"{operator} runs on the CPU only.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator} was given the CPU's generator for a tensor on the device.")
    inputs = (
        (args[0], args[2:]) if operator.overloadpacket in _CPU_INDEX_OPERATORS else (args, kwargs)
    )
    writes_to_cpu = operator._schema.is_mutable and _is_on_cpu(kwargs.get("out", args[0]))
    if writes_to_cpu or any(_is_on_cpu(leaf) and leaf.ndim for leaf in tree_leaves(inputs)):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device.")


def _is_on_cpu(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor)


def _prepare_operands(left, right):
    """Count a product's operations, and return its operands, rounded to TF32 if enabled."""
    if left.dtype in hardware.operations:
        hardware.operations[left.dtype] += 2 * left.numel() * right.shape[-1]
    uses_tf32 = hardware.always_tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    if uses_tf32 and left.dtype == torch.float32:  # TF32 drops the mantissa's last 13 bits
        bits = [operand.view(torch.int32) & -(2**13) for operand in (left, right)]
        return [operand.view(torch.float32) for operand in bits]
    return left, right


@contextmanager
def _use_device_generator():
    """Run CPU kernels with the device's random state."""
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


def register_device():
    """Register the device with torch, and return it."""

    class Module(backend_registration._DummyBackendModule):
        """``torch.sim``, this device's counterpart of ``torch.cuda``."""

        def get_amp_supported_dtype(self):
            return [torch.float16, torch.bfloat16]

        def manual_seed(self, seed):
            _generator.manual_seed(seed)

        manual_seed_all = manual_seed

        def get_rng_state(self, device=None):
            return _generator.get_state()

        def set_rng_state(self, state, device=None):
            _generator.set_state(state)

    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, Module())
    # Without this, `Module.to` assigns to `parameter.data`, which cannot change a tensor's class.
    torch.__future__.set_swap_module_params_on_conversion(True)
    # These operators have no `DeviceTensor` argument, or are called from C++.
    library = torch.library.Library("aten", "IMPL")
    for factory in _FACTORIES:
        library.impl(factory, partial(_run_operator, factory), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    library.impl("mm", _autocast_mm, "AutocastPrivateUse1")
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries.extend([library, fallbacks])
    return torch.device(DEVICE_TYPE, 0)


def _autocast_mm(left, right):
    """Autocast acts on this one operator, which is enough to show whether it is on."""
    with torch.autocast(DEVICE_TYPE, enabled=False):
        if left.dtype == torch.float32:
            dtype = torch.get_autocast_dtype(DEVICE_TYPE)
            left, right = left.to(dtype), right.to(dtype)
        return left.mm(right)


def _copy_from(source, destination, non_blocking=False):
    return _run_operator(aten.copy_.default, destination, source)

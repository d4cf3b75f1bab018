"""A fake GPU: a torch device whose tensors are computed on the CPU.

It keeps a GPU's rules. Its tensors do not mix with the CPU's, have no NumPy view, and take no CPU
generator. So it checks that code is device-neutral, but runs no CUDA kernel and times nothing.
"""

from collections import Counter

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("fake_device")
DEVICE, aten = torch.device("fake_device", 0), torch.ops.aten
INDEXING_OPERATIONS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
HOST_READ_OPERATIONS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten._linalg_check_errors,
}
synchronisations = Counter()  # the operations that would wait for the GPU, or copy to it


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset()}
        with torch.inference_mode(real.is_inference()):
            self = cls._make_wrapper_subclass(
                cls, real.shape, dtype=real.dtype, device=DEVICE, **layout
            )
        self.real_ = real
        return self

    def __repr__(self):
        return f"FakeTensor({self.real_})"

    def __format__(self, spec):
        return format(self.real_, spec)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.real_.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run_on_cpu(op, *args, **(kwargs or {}))


def check_devices(op, args, kwargs):
    name = op.overloadpacket
    given = (args[0], *args[2:]) if name in INDEXING_OPERATIONS else (args, kwargs)
    mixed = any(type(t) is torch.Tensor and t.ndim for t in pytree.tree_leaves(given))
    if mixed and name not in (aten.copy_, aten._to_copy):
        raise RuntimeError(f"{op} got tensors on two devices.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} got a CPU generator.")
    indices = [i for i in args[1] if i is not None] if name in INDEXING_OPERATIONS else []
    awkward = any(i.is_cpu or i.dtype == torch.bool for i in indices)
    if (
        mixed
        or awkward
        or name in HOST_READ_OPERATIONS
        or kwargs.get("device", DEVICE).type == "cpu"
    ):
        synchronisations[op] += 1


def run_on_cpu(op, *args, **kwargs):
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    check_devices(op, args, kwargs)
    stays = kwargs.get("device", DEVICE).type != "cpu"
    plain, named = pytree.tree_map_only(FakeDeviceTensor, lambda t: t.real_, (args, kwargs))
    out = op(*plain, **(named | {"device": "cpu"} if "device" in named else named))
    if not stays or (op._schema.is_mutable and args and type(args[0]) is torch.Tensor):
        return out
    return return_and_correct_aliasing(
        op, args, kwargs, pytree.tree_map_only(torch.Tensor, FakeDeviceTensor, out)
    )


def copy_from(source, target, non_blocking=False):
    synchronisations["copy"] += 1
    getattr(target, "real_", target).copy_(getattr(source, "real_", source))
    return target


library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_from, "PrivateUse1")
for factory in (
    aten.empty,
    aten.empty_strided,
    aten.arange,
    aten.linspace,
    aten.eye,
    aten.tril_indices,
    aten.triu_indices,
    aten.fft_rfftfreq,
):
    for op in (getattr(factory, name) for name in factory.overloads()):
        if not op._schema.is_mutable and "device" in str(op._schema):
            library.impl(op, lambda *a, op=op, **k: run_on_cpu(op, *a, **k), "PrivateUse1")

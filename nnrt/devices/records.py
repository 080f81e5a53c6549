"""The pickle records of the built-in devices."""

from nnrt.backend.device import Device
from nnrt.devices.cpu.device import CpuDevice
from nnrt.devices.cuda.device import CudaDevice
from nnrt.devices.onnxruntime import OnnxRuntimeDevice
from nnrt.io.pickle_records import Record


def describe_device(device: Device) -> Device | Record:
    """Return the record of a built-in device. Any other device is returned unchanged, and its class pickles it."""
    common_fields = {"name": str(device.name), "crossing_cost": float(device.crossing_cost)}
    if type(device) is CpuDevice:
        return Record("cpu_device", common_fields)
    if type(device) is CudaDevice:
        return Record("cuda_device", common_fields | {"index": device.index})
    if type(device) is OnnxRuntimeDevice:
        arguments = {"providers": device.providers, "cost": float(device._cost), "session_options": device._options}
        return Record("onnxruntime_device", common_fields | arguments)
    return device

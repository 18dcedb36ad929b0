"""Real work to time, and the devices to run it on. Importing this loads no framework."""

from gpunb.workloads._devices import opencl_queue, torch_device

__all__ = ["opencl_queue", "torch_device"]

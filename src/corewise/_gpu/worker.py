"""The process that owns a GPU. It calls methods of a `Device`, with pickles on stdin and stdout.

wgpu aborts the process when a device is lost, and drivers crash. Here, neither can harm another model.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray
from wgpu.backends.wgpu_native.extras import set_instance_extras

from corewise._gpu.protocol import Access, Adapter, BufferId, Dispatch, Failure, Job, ProgramId, Writes
from corewise._runtime.processes import serve_parent

_BUDGET_PERCENT = 95
"""Vulkan and DirectX refuse buffers beyond this share of what the system offers us, and do not page them."""
_PROBE_BYTES = 128 << 20
_TIMED_RUNS = 3

_KINDS: dict[str, Any] = {"DiscreteGPU": "discrete", "CPU": "software"}
_USAGE = wgpu.BufferUsage


class _Launch(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    bind_group: wgpu.GPUBindGroup
    workgroups: tuple[int, ...]


class Device:
    _device: wgpu.GPUDevice

    def __init__(self) -> None:
        set_instance_extras(backends=["Primary"], budget_for_device_creation=_BUDGET_PERCENT)  # not OpenGL
        self._adapters = wgpu.gpu.enumerate_adapters_sync()
        self._buffers: list[wgpu.GPUBuffer] = []
        self._programs: list[list[_Launch]] = []
        self._recorded: dict[ProgramId, wgpu.GPUCommandBuffer] = {}
        self._staging: wgpu.GPUBuffer | None = None
        self._pipeline, self._bind_group = cache(self._create_pipeline), cache(self._create_bind_group)

    def adapters(self) -> list[Adapter]:
        return [
            Adapter(
                each.info["device"],
                _KINDS.get(each.info["adapter_type"], "integrated"),
                each.info["backend_type"],
                each.info["description"],
                min(each.limits["max-storage-buffer-binding-size"], each.limits["max-buffer-size"]),
            )
            for each in self._adapters
        ]

    def open(self, index: int) -> None:
        self._device = self._adapters[index].request_device_sync()  # with the adapter's own limits

    def free_bytes(self, enough: int) -> int:
        """WebGPU has no such query, so this allocates until it is refused or has `enough`."""
        probes: list[wgpu.GPUBuffer] = []
        try:
            while len(probes) * _PROBE_BYTES < enough:
                probes.append(self._device.create_buffer(size=_PROBE_BYTES, usage=_USAGE.STORAGE))
        except wgpu.GPUOutOfMemoryError:
            pass
        self._destroy(probes)
        return len(probes) * _PROBE_BYTES

    def allocate(self, size: int, contents: NDArray[Any] | None) -> BufferId:
        usage = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
        self._buffers.append(buffer := self._device.create_buffer(size=size, usage=usage))
        if contents is not None:
            self._device.queue.write_buffer(buffer, 0, contents)
            if size > 1 << 20:
                self._device.queue.read_buffer(buffer, 0, 4)  # waits, which frees the upload's staging copy
        return BufferId(len(self._buffers) - 1)

    def free_all(self) -> None:
        self._recorded.clear()
        self._destroy(self._buffers)

    def compile(self, dispatches: Sequence[Dispatch]) -> ProgramId:
        launches = []
        for _, source, bindings, workgroups in dispatches:
            pipeline = self._pipeline(source, tuple(access for _, access in bindings))
            launches.append(_Launch(pipeline, self._bind_group(pipeline, bindings), workgroups))
        self._programs.append(launches)
        return ProgramId(len(self._programs) - 1)

    def run(self, jobs: Sequence[Job]) -> Iterator[NDArray[np.uint8]]:
        """Each job's output. One is sent while the GPU works on the next."""
        output = None
        for job in jobs:
            staging = self._submit(job)
            if output is not None:
                yield output
            # Commands can be submitted only once, so the next step's are recorded while the GPU is busy.
            self._recorded[job.program] = self._record(job.program)
            staging.map_sync(wgpu.MapMode.READ, 0, job.output_bytes)
            output = np.frombuffer(staging.read_mapped(0, job.output_bytes, copy=False), np.uint8).copy()
            staging.unmap()
        if output is not None:
            yield output

    def time(self, writes: Writes, program: ProgramId) -> float:
        """The least of a few runs' seconds, less those of an empty one. Recording is not counted."""

        def seconds(each: ProgramId) -> float:
            self._recorded[each] = self._record(each)
            start = perf_counter()
            staging = self._submit(Job(writes, each, BufferId(len(self._buffers) - 1), 4))
            staging.map_sync(wgpu.MapMode.READ, 0, 4)
            staging.unmap()
            return perf_counter() - start

        full, empty = (min(map(seconds, [each] * _TIMED_RUNS)) for each in (program, self.compile([])))
        return max(full - empty, full / 10)

    def _submit(self, job: Job) -> wgpu.GPUBuffer:
        """Returns the buffer into which the output will come."""
        if self._staging is None or self._staging.size < job.output_bytes:
            usage = _USAGE.MAP_READ | _USAGE.COPY_DST
            self._staging = self._device.create_buffer(size=job.output_bytes, usage=usage)
        for buffer, contents in job.writes:
            self._device.queue.write_buffer(self._buffers[buffer], 0, contents)
        ending = self._device.create_command_encoder()
        ending.copy_buffer_to_buffer(self._buffers[job.output], 0, self._staging, 0, job.output_bytes)
        commands = self._recorded.pop(job.program, None) or self._record(job.program)
        self._device.queue.submit([commands, ending.finish()])
        return self._staging

    def _record(self, program: ProgramId) -> wgpu.GPUCommandBuffer:
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, bind_group, workgroups in self._programs[program]:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bind_group)
            compute.dispatch_workgroups(*workgroups)
        compute.end()
        return encoder.finish()

    def _destroy(self, buffers: Sequence[wgpu.GPUBuffer]) -> None:
        for buffer in buffers:
            buffer.destroy()
        self._device.queue.submit([])  # only now is their memory returned

    def _create_pipeline(self, source: str, accesses: tuple[Access, ...]) -> wgpu.GPUComputePipeline:
        entries = [
            {"binding": index, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": access}}
            for index, access in enumerate(accesses)
        ]
        layouts = [self._device.create_bind_group_layout(entries=entries)]
        return self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=layouts),
            compute={"module": self._device.create_shader_module(code=source), "entry_point": "main"},
        )

    def _create_bind_group(
        self, pipeline: wgpu.GPUComputePipeline, bindings: tuple[tuple[BufferId, Access], ...]
    ) -> wgpu.GPUBindGroup:
        entries = [
            {"binding": index, "resource": self._buffers[buffer]}
            for index, (buffer, _) in enumerate(bindings)
        ]
        return self._device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)


def _replies(requests: Iterator[Any]) -> Iterator[object]:
    device = Device()
    for method, *arguments in requests:
        try:
            result = getattr(device, method)(*arguments)
            yield from result if isinstance(result, Iterator) else [result]
        except (wgpu.GPUError, RuntimeError) as error:
            yield Failure(str(error), isinstance(error, wgpu.GPUOutOfMemoryError))


if __name__ == "__main__":
    serve_parent(_replies)

"""Runs some of a model's layers on a GPU, through wgpu, with the same bits as the CPU gives.

device, worker   a GPU, behind a child process
kernels, wgsl/   the kernels
lowering         from fused ops to dispatches, and from a step's batch to a job
fitting          which layers can run there, and how many fit
rates            a short trial of a GPU's speed
"""

"""The machine: topology, memory, the thread team, child processes, the JIT and all platform-specific code."""

"""Devices, memory, threads, JIT compilation and executors."""

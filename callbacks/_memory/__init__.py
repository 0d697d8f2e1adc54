"""The parts of MemoryReport."""
